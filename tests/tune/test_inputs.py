"""Every format of model is written back as it was read, and every kind of row is tuned on."""

import shutil

import pytest
import torch
import transformers
from compare.writers import ALPHABET, RECORDS, text_of, with_tokenizer, write_records
from helpers import checkpoint_of, random_gpt, snapshot
from models.tiny import save_llama2c, save_tiny

import rewardcli
from rewardcli.models.loading import open_base_model
from rewardcli.services.tune.rounds import sha256_of

pytestmark = pytest.mark.slow

# A random model soon learns which tokens are common, so its one round is kept.
SHORT = {"rounds": 1, "steps": 48, "batch_tokens": 128, "learning_rate": 0.01, "reward_weight": 1}
IDS = torch.arange(8)[None]


def moved(model):
    network = model.trainable()
    network.assign([weight + 0.1 * weight.roll(1) for weight in network.snapshot()])
    return network


@pytest.mark.parametrize("name", ["build_nanogpt", "compiled", "config_object", "rotary"])
def test_other_peoples_checkpoints_keep_all_but_their_weights(reference, tmp_path, name):
    from rewardcli.models.formats.torch_file import load_torch_file

    model = open_base_model(reference / f"checkpoints/{name}.pt")
    network = moved(model)
    model.save(network.model, tmp_path)
    again = open_base_model(tmp_path)
    assert (again.spec, again.warnings) == (model.spec, model.warnings)
    assert torch.equal(again.network()(IDS), network.model(IDS))
    old, new = load_torch_file(model.path), load_torch_file(tmp_path / "ckpt.pt")
    assert old.keys() <= new.keys() and list(old["model"]) == list(new["model"])


def test_mup_factors_are_not_applied_twice(tmp_path):
    content = checkpoint_of(random_gpt())
    content["model_args"] |= {"mup_enabled": True, "mup_input_alpha": 3, "mup_output_alpha": 5}
    torch.save(content, tmp_path / "base.pt")
    model = open_base_model(tmp_path / "base.pt")
    network = moved(model)
    model.save(network.model, tmp_path)
    torch.testing.assert_close(open_base_model(tmp_path).network()(IDS), network.model(IDS))
    assert torch.load(tmp_path / "ckpt.pt")["model_args"] == content["model_args"]


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_checkpoint_has_what_nanogpts_train_script_resumes_from(tmp_path, has_optimizer):
    def adamw(gpt):
        groups = [[w for w in gpt.parameters() if (w.ndim > 1) == big] for big in (True, False)]
        return torch.optim.AdamW([{"params": group} for group in groups])

    def step(gpt, optimizer):
        gpt(IDS).sum().backward()
        optimizer.step()
        return int(optimizer.state[gpt.parameters()[0]]["step"])

    gpt = random_gpt().trainable()
    content = checkpoint_of(gpt, "_orig_mod.", dataset="words")
    if has_optimizer:
        step(gpt, optimizer := adamw(gpt))
        content |= {"optimizer": optimizer.state_dict(), "iter_num": 7, "best_val_loss": 1.5}
    torch.save(content, tmp_path / "base.pt")
    model = open_base_model(tmp_path / "base.pt")
    model.save(moved(model).model, tmp_path)

    saved, gpt = torch.load(tmp_path / "ckpt.pt"), open_base_model(tmp_path).network().trainable()
    assert (saved["iter_num"], saved["best_val_loss"] > 1) == (7 * has_optimizer, True)
    assert (saved["config"], saved["model_args"]) == (content["config"], content["model_args"])
    (optimizer := adamw(gpt)).load_state_dict(saved["optimizer"])
    assert step(gpt, optimizer) == 1 + has_optimizer


def test_a_llama2c_checkpoint_is_tuned(words, tmp_path, quick_reward):
    content = save_llama2c(tmp_path / "base", vocab_size=len(ALPHABET))
    result = rewardcli.tune(tmp_path / "base", words.data, tmp_path / "out", **SHORT)
    assert result.kept_round == 1, result.reason
    assert torch.load(tmp_path / "out/ckpt.pt")["model"].keys() == content["model"].keys()


@pytest.mark.parametrize(
    "kind, rows", [("gpt2", "documents"), ("qwen3", "answers"), ("gpt_neox", "chat")]
)
def test_a_hugging_face_model_on_each_kind_of_row(words, tmp_path, quick_reward, kind, rows):
    base = with_tokenizer(tmp_path / "base", kind, words.train, initializer_range=0.02)
    out = tmp_path / "out"
    data = write_records(tmp_path / "records.jsonl", rows, 400)[0]
    before = snapshot(base)
    settings = SHORT | RECORDS[rows] | {"steps": 96}
    result = rewardcli.tune(base, data, out, train_split=0.75, **settings)
    assert (result.verdict, snapshot(base)) == ("better", before)

    again = open_base_model(out)
    assert sha256_of(again.trainable().snapshot()) == result.rounds[0].weights_sha256
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert theirs.config.model_type == kind
    torch.testing.assert_close(theirs(IDS).logits, again.network()(IDS), atol=1e-3, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template


def test_the_suggested_command_decodes_as_the_model_was_tuned(cli, words, tmp_path, quick_reward):
    base = with_tokenizer(tmp_path / "base", "gpt2", words.train)
    tokenizer = shutil.move(base / "tokenizer.json", tmp_path)
    (text := tmp_path / "corpus.txt").write_text(text_of(20_000, 5))
    settings = SHORT | {"steps": 1, "top_k": 5, "bos": False, "tokenizer_path": tokenizer}
    flags = rewardcli.tune(base, text, tmp_path / "out", **settings).generate_flags
    assert {"--top-k", "5", "--no-bos", "--tokenizer-path", tokenizer} == set(flags)
    assert cli("generate", "--model", tmp_path / "out", *flags, "--prompt", "a", "--json").json


@pytest.mark.parametrize("is_text", [False, True])
def test_a_tokenizer_that_came_with_the_corpus_goes_with_the_model(
    cli, words, weak, tmp_path, quick_reward, is_text
):
    base = shutil.copy(weak, tmp_path)  # away from its data folder
    (text := tmp_path / "corpus.txt").write_text(text_of(20_000, 5))
    data, flags = (text, {"meta_path": words.data / "meta.pkl"}) if is_text else (words.data, {})
    result = rewardcli.tune(base, data, tmp_path / "out", **SHORT | {"steps": 1}, **flags)
    generate = "generate", "--model", tmp_path / "out", "--prompt", "a", "--json"
    (sample,) = cli(*generate, "--max-tokens", 8).json["samples"]
    assert cli(*generate, "--max-tokens", 8, *result.generate_flags).json["samples"] == [sample]
    assert sample["text"] == "".join(ALPHABET[i] for i in sample["ids"])


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_judge_with_another_tokenizer(words, weak, tmp_path, quick_reward, temperature):
    judge = with_tokenizer(tmp_path / "judge", "gpt2", words.train)
    settings = SHORT | {"temperature": temperature, "steps": 2}
    judged, plain = (
        rewardcli.tune(weak, words.data, tmp_path / str(i), judge=given, **settings)
        for i, given in enumerate([judge, None])
    )
    assert judged.comparison.judge == str(judge)
    assert judged.rounds[0].weights_sha256 != plain.rounds[0].weights_sha256


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--rounds 0", "--rounds cannot be 0"),
        ("--minutes nan", "--minutes cannot be nan"),
        ("--reward-weight -1", "--reward-weight cannot be -1"),
        ("--threads -1", "--threads cannot be -1"),
        ("--model {link} --output-dir {base}", "never changes a model that it reads"),
        ("--block-size 33", "--block-size 32 or less"),
        ("--output-dir {base}", "never changes a model that it reads"),
        ("--data {small} --train-split 0.3", "too small to tune on"),
    ],
)
def test_a_refusal_comes_before_the_work(cli, words, weak, tmp_path, flags, message):
    (small := tmp_path / "small.txt").write_text(text_of(700, 5))
    (link := tmp_path / "best.pt").symlink_to(weak)
    given = ["--model", weak, "--data", words.data, "--output-dir", tmp_path / "out"]
    given += flags.format(base=weak.parent, small=small, link=link).split()
    before = snapshot(tmp_path), snapshot(words.folder)
    assert message in cli("tune", *given, status=None).stderr
    assert (snapshot(tmp_path), snapshot(words.folder)) == before


def test_bfloat16_is_for_the_steps_and_the_checks_see_the_saved_weights(words, weak, tmp_path):
    settings = {"max_tokens": 8, "temperature": 0}
    short = {"rounds": 1, "steps": 8, "batch_tokens": 128, "keep": "best"}
    half, full = (
        rewardcli.tune(weak, words.data, tmp_path / p, precision=p, **short, **settings)
        for p in ("bfloat16", "float32")
    )
    ours, theirs = half.rounds[0], full.rounds[0]
    assert ours.weights_sha256 != theirs.weights_sha256
    assert ours.measures["val_loss"] == pytest.approx(theirs.measures["val_loss"], rel=0.003)
    assert half.base_measures == full.base_measures
    saved = rewardcli.compare(weak, half.output_dir, data=words.data, **settings).models[1]
    assert half.comparison.models[1].val_loss == saved.val_loss


@pytest.mark.parametrize("kind", ["qwen3", "gpt_neox"])
def test_autocast_does_not_round_the_logits(tmp_path, kind):
    save_tiny(tmp_path, kind, 50)
    network, batch = open_base_model(tmp_path).trainable(), (IDS, IDS >= 0)
    with torch.autocast("cpu", torch.bfloat16):
        (logits,) = network(batch)
    (exact,) = network(batch)
    assert 0 < (logits - exact).norm() < 0.05 * exact.norm()
    assert not torch.equal(logits, logits.bfloat16().float())
