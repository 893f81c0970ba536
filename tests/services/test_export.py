import json

import numpy as np
import pytest
from helpers import snapshot
from quality.synthetic import ALPHABET, Split, healthy, poke, write, write_old

from rewardcli import DatasetError, OutputError, TokenizationInfo, build_tokenizer
from rewardcli.dataset import export_samples
from rewardcli.services.export import export


def text(ids):
    return "".join(ALPHABET[i] for i in ids)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def load(folder, tmp_path):
    import datasets

    return datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))


def expected(layout, split):
    for ids, truth, k in zip(split.x.tolist(), split.truth.tolist(), split.k.tolist(), strict=True):
        prompt = {"prompt": text(ids[:k]), "k": k}
        if layout == "rows":
            row = {"input_ids": ids, "text": text(ids), "k": k, "label": [k / 64, 1 - k / 64]}
            yield row | {"negative": "sampled"}
        elif layout == "prompts":
            if k <= 32:
                yield prompt | {"prompt_ids": ids[:k]}
        elif ids != truth:
            sides = {"chosen": text(truth[k:]), "rejected": text(ids[k:])}
            yield prompt | sides | {"chosen_ids": truth, "rejected_ids": ids, "negative": "sampled"}


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
@pytest.mark.parametrize("layout", ["rows", "pairs", "prompts"])
def test_datasets_opens_each_export_with_the_right_rows(tmp_path, monkeypatch, layout, format):
    monkeypatch.setattr(export_samples, "_TOKENS_AT_ONCE", 5 * 4 * 64)  # several batches
    splits = healthy((12, 4))
    export(write(tmp_path / "data", splits), tmp_path / "out", layout=layout, format=format)
    loaded = load(tmp_path / "out", tmp_path)
    assert list(loaded) == ["train", "validation"]
    assert loaded["train"].to_list() == list(expected(layout, splits["train"]))
    assert loaded["validation"].to_list() == list(expected(layout, splits["val"]))


def pairs_of(tmp_path, tokenizer, natural, samples, k):
    split = Split(np.array([natural]), np.array(samples), np.full(len(samples), k))
    folder = write(tmp_path / "data", {"train": split}, tokenizer.info())
    result = export(folder, tmp_path / "out", layout="pairs")
    return result, lines(tmp_path / "out/train.jsonl")


def test_a_pair_with_equal_sides_is_left_out_and_counted(tmp_path):
    tokenizer = build_tokenizer("char", vocabulary=["a", "b", "ab", "ba"])
    same_ids, same_text, different = [0, 2, 0], [0, 0, 3], [0, 1, 1]
    result, rows = pairs_of(tmp_path, tokenizer, same_ids, [same_ids, same_text, different], 1)
    assert [row["rejected_ids"] for row in rows] == [different]
    assert (result.files[0].rows, result.files[0].left_out) == (1, 2)
    assert "| train | train.jsonl | 1 | 2 |" in result.card.read_text()


def test_ids_are_kept_and_texts_join_up_when_k_cuts_a_character(tmp_path):
    gpt2 = build_tokenizer("bpe")
    natural = gpt2.encode("Hi 😀 you").tolist()
    sample = [*natural[:2], *gpt2.encode("o").tolist() * 2]
    _, [row] = pairs_of(tmp_path, gpt2, natural, [sample], 2)
    assert gpt2.encode(gpt2.decode(sample)).tolist() != sample == row["rejected_ids"]
    assert (row["prompt"], row["chosen"], row["rejected"]) == ("Hi ", "😀 you", "\ufffdoo")


@pytest.mark.slow
def test_trl_trains_on_a_pairs_export(tmp_path):
    import torch
    from transformers import AutoTokenizer, GPT2Config, GPT2ForSequenceClassification
    from trl import RewardConfig, RewardTrainer

    splits = healthy((12, 4), size=16)
    export(write(tmp_path / "data", splits), tmp_path / "out", layout="pairs", format="parquet")
    pairs = load(tmp_path / "out", tmp_path)["train"]
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    config = GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=16, num_labels=1)
    model = GPT2ForSequenceClassification(config)
    before = model.score.weight.detach().clone()
    settings = {"max_steps": 3, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    arguments = RewardConfig(str(tmp_path / "trl"), report_to="none", **settings)
    trainer = RewardTrainer(model, arguments, train_dataset=pairs, processing_class=tokenizer)
    result = trainer.train()
    assert result.global_step == 3 and np.isfinite(result.training_loss)
    assert not torch.equal(model.score.weight, before)
    assert list(trainer.train_dataset["rejected_ids"]) == list(pairs["rejected_ids"])


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_ids_alone_are_exported_without_text(tmp_path, format):
    splits = healthy((2, 0))
    splits["train"].x[0, -1] = 2**32 - 1
    folder = write(tmp_path / "data", splits, TokenizationInfo("ids", 2**32))
    result = export(folder, tmp_path / "out", format=format)
    assert result.columns == ("input_ids", "k", "label", "negative")
    assert "--meta-path" in result.warnings[0]
    assert result.warnings[1] == "No val file: the split is empty."
    loaded = load(tmp_path / "out", tmp_path)
    assert (list(loaded), loaded["train"][0]["input_ids"][-1]) == (["train"], 2**32 - 1)


def test_an_old_dataset_gives_rows_and_prompts_but_no_pairs(tmp_path):
    splits = healthy((12, 4))
    folder = write_old(tmp_path / "old", splits)
    export(folder, tmp_path / "out", layout="prompts")
    prompts = [row["prompt_ids"] for row in lines(tmp_path / "out/val.jsonl")]
    assert prompts == [row["prompt_ids"] for row in expected("prompts", splits["val"])]
    with pytest.raises(DatasetError, match="natural blocks"):
        export(folder, tmp_path / "pairs", layout="pairs")


def test_a_damaged_dataset_is_not_exported(tmp_path):
    poke(write(tmp_path / "data") / "val_y.bin", "<f4", 0, np.nan)
    with pytest.raises(DatasetError, match="not finite"):
        export(tmp_path / "data", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_only_equal_pairs_is_an_error(tmp_path):
    splits = healthy((2, 1))
    for split in splits.values():
        split.resample(split.truth)
    with pytest.raises(DatasetError, match="both sides are equal"):
        export(write(tmp_path / "data", splits), tmp_path / "out", layout="pairs")


def test_an_export_is_replaced_only_when_asked_and_only_once_whole(tmp_path):
    folder, out = write(tmp_path / "data"), tmp_path / "out"
    export(folder, out)
    (out / "notes.txt").write_text("mine")
    before = snapshot(out)
    with pytest.raises(OutputError, match="overwrite=True"):
        export(folder, out, format="parquet")

    def interrupt(task, *_):
        if task == "Exporting val":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(folder, out, layout="pairs", overwrite=True, progress=interrupt)
    assert snapshot(out) == before
    export(folder, out, format="parquet", overwrite=True)
    names = {path.name for path in out.glob("[!.]*")}
    assert names == {"README.md", "notes.txt", "train.parquet", "val.parquet"}


def test_a_readme_of_the_users_own_is_never_replaced(tmp_path):
    folder = write(tmp_path / "data")
    (tmp_path / "README.md").write_text("# Tools\n\n- rewardcli\n")
    before = snapshot(tmp_path)
    with pytest.raises(OutputError, match="was not written by `export`"):
        export(folder, tmp_path, overwrite=True)
    assert snapshot(tmp_path) == before


def test_datasets_does_not_give_an_earlier_exports_rows_from_its_cache(tmp_path):
    for blocks in (12, 20):
        dataset = write(tmp_path / f"data-{blocks}", healthy((blocks, 4)))
        export(dataset, tmp_path / "out", overwrite=True)
        assert list(load(tmp_path / "out", tmp_path)["train"]) == lines(
            tmp_path / "out/train.jsonl"
        )
