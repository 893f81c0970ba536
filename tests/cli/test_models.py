"""What the commands tell the user about a model, and about the way that it is run."""

import json
import sys

import pytest
import torch
from helpers import bins

from rewardcli import RewardDataConfig
from rewardcli.models.runtime import Runtime
from rewardcli.progress import silent
from rewardcli.services.prepare.engine import Engine
from rewardcli.services.prepare.job import plan_job

MODEL, DATA = "out-shakespeare-char/ckpt.pt", "data/shakespeare_char"
SMALL = ["--max-blocks", 2, "--block-size", 8]


def test_every_command_that_opens_a_model_names_its_unknown_settings(cli, workspace):
    checkpoint = torch.load(MODEL)
    checkpoint["model_args"]["wobble"] = 2
    torch.save(checkpoint, MODEL)
    for words in (
        ["prepare", *SMALL, "--dry-run"],
        ["prepare", *SMALL],
        ["prepare", *SMALL],  # up to date
        ["detect", MODEL],
        ["detect", DATA, "--model", MODEL],
        ["validate-bins", DATA, "--model", MODEL],
        ["inspect", "data/reward_dataset", "--model", MODEL],
    ):
        result = cli(*words, "--json")
        assert result.stderr.count("wobble") == 1, words
        assert sum("wobble" in warning for warning in result.json["warnings"]) == 1, words


def test_detect_names_an_adapter(cli, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "PEFT adapter" in cli("detect", tmp_path, status=1).stderr


def test_prepare_says_and_records_that_it_fell_back_to_torch(cli, workspace, monkeypatch):
    cli("prepare", *SMALL, "--kernel", "torch", "--output-dir", "plain")
    monkeypatch.setitem(sys.modules, "rewardcli.models.decoders.compiled.decoder", None)
    result = cli("prepare", *SMALL, "--kernel", "compiled", "--output-dir", "out", "--json")
    assert result.stderr.count("compiled kernels failed") == 1
    assert any("compiled kernels failed" in note for note in result.json["notes"])
    recorded = json.loads((workspace / "out/manifest.json").read_text())["run"]["kernel"]
    assert result.json["kernel"] == recorded == "torch"
    assert bins("out") == bins("plain")


def test_prepare_makes_its_gpu_the_current_device_before_loading(workspace, monkeypatch):
    def stop(device):
        raise InterruptedError(device)

    monkeypatch.setattr(torch.cuda, "set_device", stop)
    with pytest.raises(InterruptedError, match="cuda:3"):
        Engine(plan_job(RewardDataConfig(), silent), Runtime(device=torch.device("cuda:3")))
