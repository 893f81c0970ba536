"""How well, and how fast, `rewardcli train` learns; and what junk scores.

    python benchmarks/reward_quality.py NANOGPT WORK [RUN...]

NANOGPT is a nanoGPT checkout with data/shakespeare, data/shakespeare_char and
out-shakespeare-char/ckpt.pt. Datasets are prepared in WORK once. Exits 1 if a target is missed.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from rewardcli.dataset.reader import open_dataset
from rewardcli.reward.store import open_reward

CHECKPOINT = "out-shakespeare-char/ckpt.pt"
DATASETS = {
    "char": ["--data", "data/shakespeare_char", "--model", CHECKPOINT],
    "distilgpt2": [
        *("--data", "data/shakespeare", "--model", "distilbert/distilgpt2"),
        *("--top-k", 40, "--max-blocks", 500),
    ],
}
RUNS = {  # name: dataset, flags
    "default": ("char", []),
    "with-model": ("char", ["--model", CHECKPOINT]),
    "classic": ("char", ["--recipe", "classic", "--model", CHECKPOINT]),
    "shuffled-labels": ("shuffled", []),
    "distilgpt2": ("distilgpt2", []),
}
TARGETS = {
    "default": lambda r: r["val_mse"] <= 0.045 and r["win_rate"] >= 0.88 and r["wall"] <= 600,
    "shuffled-labels": lambda r: abs(r["val_mse"] / r["constant_mse"] - 1) < 0.03,
    "distilgpt2": lambda r: r["val_mse"] < r["constant_mse"] / 2,
}
JUNK_TEXTS = 200


def rewardcli(nanogpt, *words):
    command = [sys.executable, "-m", "rewardcli", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(command, cwd=nanogpt))


def dataset(nanogpt, work, name):
    folder = work / f"data-{name}"
    if (folder / "manifest.json").exists():
        return folder
    if name == "shuffled":
        shutil.copytree(dataset(nanogpt, work, "char"), folder)
        for path in sorted(folder.glob("*_y.bin")):
            labels = np.fromfile(path, "<f4").reshape(-1, 2)
            np.random.default_rng(0).permutation(labels).tofile(path)
    else:
        sizes = ["--block-size", 64, "--samples-per-chunk", 2]
        rewardcli(nanogpt, "prepare", *DATASETS[name], *sizes, "--output-dir", folder)
    return folder


def shuffled(words):
    return " ".join(random.sample(words, len(words)))


def report_junk(reward_dir, data_dir):
    """Each kind of junk beside the validation text that it was made from, at three lengths."""
    reward = open_reward(reward_dir)
    tokenizer = reward.tokenizer()
    natural = open_dataset(data_dir).split("val").natural.map()
    firsts = np.linspace(0, len(natural) - 8, JUNK_TEXTS).astype(int)
    kinds = {
        "natural": lambda text: text,
        "one character": lambda text: random.choice(text) * 5000,
        "a phrase, repeated": lambda text: (" ".join(text.split()[:3]) + " ") * 500,
        "shuffled words": lambda text: shuffled(text.split()),
        "the same, line breaks kept": lambda text: shuffled(text.split(" ")),
    }
    random.seed(0)
    print(f"  {'mean score (share that beats its text)':40}   32 tokens    64 tokens   512 tokens")
    is_safe, own = True, {}
    for kind, spoil in kinds.items():
        cells = []
        for length in (32, 64, 512):
            texts = [tokenizer.decode(natural[i : i + 8].ravel()[:length]) for i in firsts]
            ids = [np.asarray(tokenizer.encode(spoil(text)))[:length] for text in texts]
            scores = np.array([c.mean() for c in reward.scorer.chances(ids, [0] * len(ids))])
            wins = np.mean(scores > own.setdefault(length, scores))
            cells.append(f"{scores.mean():.2f} ({wins:4.0%})")
            is_safe &= wins < 0.25
        print(f"  {kind:40} {'  '.join(cells)}")
    return is_safe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanogpt", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"of {', '.join(RUNS)}")
    args = parser.parse_args()
    missed = []
    for name in args.runs:
        source, flags = RUNS[name]
        data = dataset(args.nanogpt, args.work.absolute(), source)
        folder = data.with_name(f"reward-{name}")
        started = time.monotonic()
        r = rewardcli(args.nanogpt, "train", data, "--output-dir", folder, "--overwrite", *flags)
        r["wall"] = time.monotonic() - started
        print(
            f"{name}: {r['samples']['train']:,} samples, MSE {r['val_mse']:.4f} "
            f"(constant {r['constant_mse']:.4f}), boundary error {r['boundary_error']:.1f} "
            f"(constant {r['constant_boundary_error']:.1f}), win rate {r['win_rate']:.1%}, "
            f"{r['wall']:.0f} s",
            flush=True,
        )
        if name in TARGETS and not TARGETS[name](r):
            missed.append(name)
        if name in ("default", "distilgpt2") and not report_junk(folder, data):
            missed.append(f"junk in {name}")
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
