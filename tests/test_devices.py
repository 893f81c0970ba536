"""What `make check-gpu` runs on each GPU. The CPU runs a part of it, so the checks stay sound."""

import numpy as np
import pytest
import torch
from compare.writers import text_of, with_tokenizer
from helpers import gpu_marks, ragged_requests
from models.tiny import TINY, save_tiny

from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import open_generator
from rewardcli.models.loading import open_model


def cases(on_gpu, on_cpu):
    gpus = [pytest.param(name, case, marks=m) for name, m in gpu_marks().items() for case in on_gpu]
    return [*gpus, *(("cpu", case) for case in on_cpu)]


@pytest.mark.parametrize("device, kind", cases(TINY, ["llama", "gpt_neox"]))
def test_each_family_agrees_with_transformers_on_the_cpu(tmp_path, device, kind):
    theirs, ids = save_tiny(tmp_path, kind), np.random.default_rng(0).integers(90, size=(3, 20))
    expected = theirs(torch.from_numpy(ids)).logits.detach().flatten(0, 1)
    exact, half = (
        open_generator(open_model(tmp_path), 0, device=device, precision=precision)
        for precision in ("float32", "bfloat16")
    )
    assert exact.device.type == half.device.type == device
    errors = [(torch.cat(list(g.read(list(ids)))).cpu() - expected).abs() for g in (exact, half)]
    assert errors[0].max() < 1e-3 and 0 < errors[1].mean() < 0.05 * expected.std()

    requests, greedy = ragged_requests(12, 90, 20), Sampling(vocab_size=90, temperature=0)
    for generator, margin in ((exact, 1e-3), (half, 0.3 * expected.std())):
        for request, new in zip(requests, generator.generate(requests, greedy), strict=True):
            row = torch.tensor([*request.prompt, *new])
            logits = theirs(row[None]).logits[0, len(request.prompt) - 1 : -1]
            assert len(new) == request.limit
            assert (logits.amax(-1) - logits[range(len(new)), new] < margin).all()


@pytest.mark.slow
@pytest.mark.parametrize("device, kind", cases(["gpt2", "qwen3", "gpt_neox"], ["qwen3"]))
def test_every_command_runs_in_bfloat16(cli, tmp_path, monkeypatch, device, kind):
    def run(line):
        return cli(*line.split(), "--device", device, "--json").json

    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(text := text_of(6000, 1))
    with_tokenizer(tmp_path / "base", kind, text)
    half = "--data corpus.txt --precision bfloat16"

    made = run(f"prepare --model base {half} --block-size 16 --max-blocks 100 --output-dir set")
    assert (made["device"].partition(":")[0], made["precision"]) == (device, "bfloat16")
    assert run("inspect set --model base")["ok"]
    judging = "--judge base --judge-tokens 8000 --precision bfloat16"
    trained = run(f"train set {judging} --epochs 6 --output-dir reward")
    assert trained["win_rate"] > 0.8 and trained["val_mse"] < trained["constant_mse"] / 2
    assert run("score --reward reward set")["win_rate"] > 0.8
    steered = run("generate --model base --reward reward --prompt a --max-tokens 9 --ignore-eos")
    assert len(steered["samples"][0]["ids"]) == 9

    steps = "--rounds 1 --steps 16 --batch-tokens 128 --learning-rate 0.02"
    assert run(f"tune --model base {half} --max-tokens 8 {steps}")["verdict"] == "better"
    base, tuned = run(f"compare base out-tuned {half} --max-tokens 8 --count 64")["models"]
    assert tuned["val_loss"] < base["val_loss"]
