"""A judge with the model's tokenizer teaches it what the corpus lacks."""

import numpy as np
import pytest
import torch
from compare.writers import ALPHABET, ids_of, trained
from helpers import random_gpt, write_bins, write_meta

import rewardcli
from rewardcli.dataset.samples import NaturalRows
from rewardcli.generation.draw import Sampling
from rewardcli.models.bos import with_bos
from rewardcli.models.trainable import Trainable
from rewardcli.services.tune.learner import Learner
from rewardcli.services.tune.ranks import Ranks

SETTINGS = {"rounds": 3, "steps": 24, "batch_tokens": 256, "learning_rate": 2e-3, "max_tokens": 12}
SETTINGS |= {"temperature": 0}


@pytest.mark.parametrize("bos", [None, 4])
def test_each_answer_token_is_set_against_the_teachers_view_of_its_own_place(bos):
    ours, theirs = random_gpt(7), random_gpt(5, layers=1)
    student, teacher = (gpt if bos is None else with_bos(gpt, bos) for gpt in (ours, theirs))
    ids = np.array([[1, 2, 3, 1, 0, 0], [4, 3, 2, 2, 1, 3], [2, 0, 0, 0, 0, 0]])
    length, prompt = np.array([4, 6, 1]), np.array([2, 0, 0])

    def read(rows):
        return torch.cat([teacher(torch.from_numpy(row)[None])[0].softmax(-1) for row in rows])

    learner = Learner(Trainable.of_transformer(ours), Sampling(vocab_size=5), bos, Ranks())
    learner.begin_round()
    figures = learner.distil(NaturalRows(ids, length, None, prompt), read, 0)
    every = torch.from_numpy(ids)
    nats = -(teacher(every).softmax(-1) * student(every).log_softmax(-1)[..., :5]).sum(-1)
    exact = torch.cat([nats[0, 1:3], nats[1, :5]]).mean()
    assert figures["distillation_loss"] == pytest.approx(float(exact), rel=1e-5)


@pytest.mark.slow
def test_words_that_the_training_split_lacks_are_learnt_from_the_judge(cli, words, good, tmp_path):
    train = " ".join(word for word in words.train.split() if not {*word} & {*"aeo"})
    data = write_bins(tmp_path / "data", ids_of(train), ids_of(words.val))
    write_meta(data / "meta.pkl", ALPHABET)
    model = words.save("narrow", trained(words.good, train, 150))

    def tune(name, **more):
        return rewardcli.tune(model, data, tmp_path / name, judge=good, **SETTINGS, **more)

    def stop(finished):
        if finished.number == 2:
            raise KeyboardInterrupt

    result = tune("whole")
    assert [bool(r.judge_weight) for r in result.rounds] == [False, True, True]
    assert (result.rounds[1].parent, result.kept_round) == (0, 3)
    base, tuned = result.comparison.models
    assert tuned.val_loss < 0.8 * base.val_loss

    with pytest.raises(KeyboardInterrupt):
        tune("resumed", on_round=stop)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    flags += ["--model", model, "--data", data, "--judge", good]
    shown = cli("tune", *flags, "--output-dir", tmp_path / "resumed", columns=300)
    assert "Round 2: distilling the judge, since the held-out loss had stopped" in shown.stdout
    assert tune("resumed").rounds[2].weights_sha256 == result.rounds[2].weights_sha256
