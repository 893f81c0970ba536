"""Our models against an independent forward pass, and that pass against the producers' own."""

import runpy

import numpy as np
import pytest
import torch

from rewardcli.generation.generator import open_generator
from rewardcli.models.decoders.base import Rows
from rewardcli.models.loading import open_model
from rewardcli.models.runtime import Runtime
from rewardcli.reward.store import open_reward


@pytest.mark.parametrize("kernel", ["torch", "compiled"])
@pytest.mark.parametrize("name", ["nanogpt", "rotary", "build_nanogpt"])
def test_every_path_gives_the_golden_logits(fixtures, name, kernel):
    golden, model = (
        np.load(fixtures / "golden/outputs.npz"),
        open_model(fixtures / f"golden/{name}.pt"),
    )
    ids = torch.from_numpy(golden["ids"])
    read = open_generator(model, 0, device="cpu", kernel=kernel).read(golden["ids"])
    decoder = model.decoder(Runtime(device=torch.device("cpu"), kernel=kernel))
    decoder.prefill(torch.cat([ids, ids[:, :1]], 1), Rows(np.arange(3), np.zeros(3, int)))
    stepped = torch.stack([decoder.step(ids[:, i], i).clone() for i in range(10)], 1)
    for logits in (model.network()(ids), torch.cat(list(read)).view(3, 10, -1), stepped):
        assert np.abs(logits.numpy() - golden[name]).max() < 2e-5


def test_a_reward_checkpoint_gives_the_golden_probabilities(fixtures):
    golden = np.load(fixtures / "golden/outputs.npz")
    found = open_reward(fixtures / "golden/reward_head.pt").scorer.scores(golden["ids"])
    assert np.abs(found - golden["reward_head"][:, 0]).max() < 1e-5
    assert np.ptp(found) > 0.01


@pytest.mark.parametrize("name", ["compiled", "rotary", "build_nanogpt", "reward_head"])
def test_the_golden_forward_pass_matches_the_producers_own(fixtures, reference, name):
    maker = runpy.run_path(fixtures / "golden/make.py")
    module = "model" if name == "reward_head" else "__main__"
    with torch.serialization.safe_globals([(maker["GPTConfig"], f"{module}.GPTConfig")]):
        saved = torch.load(reference / f"checkpoints/{name}.pt")
    settings = saved.get("model_args") or vars(saved["config"])
    theirs = np.load(reference / f"checkpoints/{name}.npz")
    expected = theirs["probs" if name == "reward_head" else "logits"]
    for ids, row in zip(theirs["ids"], expected, strict=True):
        ours = maker["forward"](saved["model"], settings, ids, tanh=name == "build_nanogpt")
        assert np.abs(ours[..., :128] - row).max() < 2e-5
