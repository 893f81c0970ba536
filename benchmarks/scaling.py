"""Ranks, long runs and huge corpora: python benchmarks/scaling.py [ranks] [memory] [start]

Needs 4 GB of scratch space.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import REWARDCLI, ROOT, make_checkpoint, run, target
from helpers import bins, write_bins, write_meta

CHECKOUT = ROOT / "fixtures/nanogpt"

# Prints when sampling began, counted from the start of the process.
FIRST_TOKEN = """
import sys, time
from rewardcli import RewardDataConfig, prepare
began = []
def progress(task, *counts):
    if task == "Sampling":
        began.append(time.time())
model, data, output = sys.argv[1:]
config = RewardDataConfig(model, data_path=data, output_dir=output, max_blocks=100)
prepare(config, progress=progress)
print(began[0])
"""


def ranks(scratch):
    job = [
        "prepare",
        "--model",
        CHECKOUT / "out-shakespeare-char/ckpt.pt",
        "--threads",
        1,
        "--json",
    ]
    job += ["--data", CHECKOUT / "data/shakespeare_char", "--samples-per-chunk", 320]
    run(*REWARDCLI, *job, "--dry-run")  # compiles the kernels
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    results = {
        n: run(
            *torchrun,
            "--nproc-per-node",
            n,
            "-m",
            "rewardcli",
            *job,
            "--output-dir",
            scratch / str(n),
        )
        for n in (1, 2)
    }
    assert bins(scratch / "1") == bins(scratch / "2")
    sampling = {n: json.loads(result.stdout)["sampling_seconds"] for n, result in results.items()}
    for n, result in results.items():
        print(
            f"{n} one-thread rank(s): {sampling[n]:.1f} s sampling, {result.seconds:.1f} s in all"
        )
    target("two ranks over one", sampling[1] / sampling[2], least=1.8)


def corpus(folder, tokens):
    ids = np.random.default_rng(0).integers(0, 65, 1 << 20).astype("<u2")
    write_bins(folder, [], ids[:1600])
    write_meta(folder / "meta.pkl", [chr(40 + i) for i in range(65)])
    with (folder / "train.bin").open("wb") as file:
        for start in range(0, tokens, len(ids)):
            file.write(ids[: tokens - start].tobytes())
        os.fsync(file.fileno())
    return folder


def memory(scratch):
    job = ["prepare", "--model", make_checkpoint(scratch / "ckpt.pt"), "--kernel", "compiled"]
    job += ["--data", corpus(scratch / "data", 1_600_000)]
    run(*REWARDCLI, *job, "--dry-run")
    peaks = []
    for blocks in (1000, 100_000):
        result = run(
            *REWARDCLI, *job, "--max-blocks", blocks, "--output-dir", scratch / str(blocks)
        )
        peaks.append(result.megabytes)
        print(f"{blocks * 10:,} samples: {result.megabytes:.0f} MB, {result.seconds:.1f} s")
    target("peak memory, a million samples over ten thousand", peaks[1] / peaks[0], most=1.05)


def start(scratch):
    model = make_checkpoint(scratch / "ckpt.pt")
    small, large = corpus(scratch / "small", 1_000_000), corpus(scratch / "large", 2_000_000_000)

    def evict():
        with (large / "train.bin").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read():
        began, buffer = time.perf_counter(), bytearray(1 << 20)
        with (large / "train.bin").open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        return time.perf_counter() - began

    def first_token(data):
        began = time.time()
        result = run(sys.executable, "-c", FIRST_TOKEN, model, data, tempfile.mkdtemp(dir=scratch))
        return float(result.stdout) - began, result.megabytes

    base_seconds, base_megabytes = min(first_token(small) for _ in range(2))
    print(f"2 MB: sampling starts after {base_seconds:.1f} s, {base_megabytes:.0f} MB")
    for source, before in (("disk", evict), ("page cache", read)):
        before()
        reading = read()
        before()
        seconds, megabytes = first_token(large)
        print(f"4 GB from the {source}: one read {reading:.2f} s, sampling after {seconds:.2f} s")
        target(f"start over one read, from the {source}", seconds / reading, most=3)
    target("more MB than on a small file", megabytes - base_megabytes, most=200)


if __name__ == "__main__":
    for part in (ranks, memory, start):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as name:
                part(Path(name))
