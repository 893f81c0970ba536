"""Devices, platforms and failures of the machine. CUDA, MPS, macOS and Windows are stand-ins."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint_of, random_gpt, save_checkpoint
from models.tiny import save_tiny

from rewardcli import ConfigurationError, ModelError
from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import Generator, open_generator
from rewardcli.generation.request import Request
from rewardcli.models.decoders.dense import gpt_decoder
from rewardcli.models.formats.huggingface import write_pretrained
from rewardcli.models.loading import open_model
from rewardcli.models.runtime import Runtime, pick_device, pick_runtime

IDS = torch.arange(16)[None]


@pytest.fixture
def four_gpus(monkeypatch):
    """Device 2 is the current one, and device 1 is too old for bfloat16."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda d: (7 if d.index == 1 else 9, 0)
    )


def test_cuda_means_the_current_device_or_the_ranks(four_gpus):
    assert pick_device("cuda") == pick_device("auto") == torch.device("cuda:2")
    assert pick_device("cuda:0", local_rank=3) == torch.device("cuda:0")
    assert pick_device("auto", local_rank=5) == torch.device("cuda:1")
    assert [pick_runtime(0, name).precision for name in ("cuda", "cuda:1")] == [
        "bfloat16",
        "float32",
    ]


def test_cuda_batches_are_sized_from_free_memory_and_count_top_p(monkeypatch):
    decoder, free = gpt_decoder(random_gpt(rows=50_000), Runtime(device=torch.device("cpu"))), 10**9
    decoder.device = torch.device("cuda:0")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 80 * 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 3 * 10**9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 2 * 10**9)
    generator, logits = Generator(decoder), 4 * 50_000
    plain = generator.rows_in_memory(16, 16, Sampling(vocab_size=50_000))
    top_p = generator.rows_in_memory(16, 16, Sampling(vocab_size=50_000, top_p=0.9))
    assert 10**9 < plain * 4 * logits < 2 * 10**9
    assert 10**9 < top_p * 10 * logits < 2 * 10**9
    free = 0
    assert generator.rows_in_memory(16, 16, Sampling(vocab_size=50_000)) == plain // 2


def test_mps_is_used_only_by_name_and_in_half_precision_only_where_that_is_right(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pick_device("auto").type == "cpu"
    monkeypatch.setattr(torch, "__version__", "2.12.1")
    assert pick_runtime(0, "mps") == Runtime(device=torch.device("mps:0"), precision="float32")
    for precision in ("float16", "bfloat16"):
        with pytest.raises(ConfigurationError, match=r"wrong results before torch 2\.13"):
            pick_runtime(0, "mps", precision)
    monkeypatch.setattr(torch, "__version__", "2.13.0+cpu")
    assert pick_runtime(0, "mps", "float16").precision == "float16"


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])
@pytest.mark.parametrize("stage", ["import", "compile"])
def test_kernels_that_fail_give_way_to_torch(tmp_path, monkeypatch, kind, stage):
    def fail(*arguments):
        raise RuntimeError("LLVM cannot select an instruction")

    save_tiny(tmp_path, kind)
    if stage == "import":
        for module in ("decoder", "modules"):
            monkeypatch.setitem(sys.modules, f"rewardcli.models.decoders.compiled.{module}", None)
    else:
        monkeypatch.setattr("rewardcli.models.decoders.compiled.linear._multiply", fail)
    asked, plain = (
        open_generator(open_model(tmp_path), 0, device="cpu", kernel=kernel)
        for kernel in ("compiled", "torch")
    )
    assert asked.kernel == "torch"
    assert ("LLVM" if stage == "compile" else "ModuleNotFoundError") in asked.notes[0]
    job = [Request([1, 2], 5)], Sampling(vocab_size=90)
    assert np.array_equal(asked.generate(*job), plain.generate(*job))


KERNEL = """
from rewardcli.models.decoders.compiled.simd import kernel

@kernel
def double(x):
    return 2 * x
"""


@pytest.mark.filterwarnings("ignore::numba.NumbaPerformanceWarning")
@pytest.mark.parametrize("fault", ["*.nbi", "*.nbc", "full"])
def test_a_kernel_runs_when_its_cache_is_damaged_or_full(tmp_path, monkeypatch, fault):
    def double():
        spec = importlib.util.spec_from_file_location("doubling", tmp_path / "doubling.py")
        monkeypatch.setitem(sys.modules, "doubling", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["doubling"])
        return sys.modules["doubling"].double(21)

    def full(*arguments):
        failures.append(arguments)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    (tmp_path / "doubling.py").write_text(KERNEL)
    if fault == "full":
        failures = []
        monkeypatch.setattr(os, "replace", full)
        assert double() == 42
        assert failures
        return
    double()
    (path,) = tmp_path.rglob(fault)
    path.write_bytes(damaged := path.read_bytes()[:40])
    assert double() == double() == 42
    assert path.read_bytes() != damaged  # so later runs have a cache again


def test_numba_brings_no_openmp_of_its_own_on_macos():
    code = (
        "import runpy, sys, numba; sys.platform = 'darwin'\n"
        "runpy.run_path(sys.argv[1]); print(numba.config.THREADING_LAYER)"
    )
    path = importlib.util.find_spec("rewardcli.models.decoders.compiled.simd").origin
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert result.stdout == "workqueue\n", result.stderr


@pytest.mark.parametrize("stage", ["open", "copy", "transformers"])
def test_running_out_of_memory_while_loading_is_a_plain_error(tmp_path, monkeypatch, stage):
    def too_much(*arguments, **options):
        torch.empty(2**60, dtype=torch.uint8)

    save_tiny(tmp_path, "gpt_neox") if stage == "transformers" else save_checkpoint(
        tmp_path / "ckpt.pt"
    )
    target = {
        "open": "torch.load",
        "copy": "torch.Tensor.to",
        "transformers": "transformers.AutoModelForCausalLM.from_pretrained",
    }
    monkeypatch.setattr(target[stage], too_much)
    with pytest.raises(ModelError, match="not enough memory to load"):
        open_generator(open_model(tmp_path), 0, device="cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's list of mapped files")
def test_an_open_checkpoint_is_not_mapped(tmp_path):
    # Windows refuses to write a file that is mapped.
    model = open_model(path := save_checkpoint(tmp_path / "ckpt.pt"))
    assert str(path) not in Path("/proc/self/maps").read_text()
    network = model.network()
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert network(IDS).isfinite().all()


@pytest.mark.parametrize("kind", ["checkpoint", "gpt2", "llama", "gpt_neox"])
def test_saving_again_does_not_disturb_weights_that_were_read(tmp_path, kind):
    path = tmp_path / ("ckpt.pt" if kind == "checkpoint" else "model.safetensors")
    if kind == "checkpoint":
        torch.save(checkpoint_of(random_gpt()), path)
    else:
        save_tiny(tmp_path, kind) if kind != "gpt2" else write_pretrained(tmp_path, random_gpt())
    model, unread, checksum = (
        open_model(tmp_path),
        open_model(tmp_path),
        open_model(tmp_path).sha256(),
    )
    unread.sha256()
    network = model.network()
    before = network(IDS)
    with path.open("r+b") as file:  # in place, as torch.save does
        file.write(bytes(path.stat().st_size + 1))
    assert torch.equal(network(IDS), before)
    assert model.sha256() == checksum
    (logits,) = open_generator(model, 0, device="cpu").read(IDS.tolist())
    torch.testing.assert_close(logits, before[0])
    with pytest.raises(ModelError, match="was rewritten"):
        unread.network()
