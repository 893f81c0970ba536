"""Steered samples of a character model, beside what lowering its temperature gives.

python benchmarks/steering.py NANOGPT REWARD [--split train] [--settings 8x8 16x4]

NANOGPT is a checkout with out-shakespeare-char/ckpt.pt, and REWARD a folder from `train`. A word
is real if the training text has it. Choose settings with --split train and another --seed, so that
the default prompts and seed stay unseen.
"""

import argparse
import re
from pathlib import Path

import numpy as np
from common import target

import rewardcli

PROMPT_TOKENS = 16
TEMPERATURES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)


def words_of(text):
    return re.findall(r"[a-z']+", text.lower())


def measure(name, texts, known, size, seconds=None):
    """The share of real words, and how many distinct words there are among `size` of them."""
    rows = [words_of(text)[1:-1] for text in texts]  # the first and the last may be cut
    words = [word for row in rows for word in row]
    if len(words) < size:
        raise SystemExit(f"{name} has only {len(words):,} words; use longer samples.")
    counts = np.array([(sum(word in known for word in row), len(row)) for row in rows])
    real = counts[:, 0].sum() / len(words)
    error = (counts[:, 0] - real * counts[:, 1]).std() * len(rows) ** 0.5 / len(words)
    distinct = set(words[:size])
    time = "" if seconds is None else f"{seconds:.1f} s"
    print(
        f"| {name} | {real:.1%} ± {2 * error:.1%} | {len(distinct):,} | {len(distinct & known):,} "
        f"| {time} |",
        flush=True,
    )
    return real, len(distinct)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanogpt", type=Path)
    parser.add_argument("reward")
    parser.add_argument("--split", choices=["train", "val"], default="val")
    parser.add_argument("--settings", nargs="*", default=[], metavar="CANDIDATESxTOKENS")
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args()

    data = args.nanogpt / "data/shakespeare_char"
    decode = rewardcli.TokenizationManager(data).decode
    text = {split: decode(np.fromfile(data / f"{split}.bin", "<u2")) for split in ("train", "val")}
    known, source = set(words_of(text["train"])), text[args.split]
    ends = np.linspace(PROMPT_TOKENS, len(source) - args.tokens, args.prompts).astype(int)
    prompts = [source[end - PROMPT_TOKENS : end] for end in ends]
    size = args.prompts * args.tokens // 7

    def run(name, **settings):
        model = args.nanogpt / "out-shakespeare-char"
        result = rewardcli.generate(
            model, prompts=prompts, max_tokens=args.tokens, seed=args.seed, **settings
        )
        return measure(name, [s.text for s in result.samples], known, size, result.seconds)

    print(f"| text | real words | distinct, of {size:,} words | distinct and real | time |")
    measure("the corpus", [source[end : end + args.tokens] for end in ends], known, size)
    curve = np.array(sorted(run(f"temperature {t:g}", temperature=t) for t in TEMPERATURES))
    real, distinct = run("steered, by default", reward=args.reward)
    for setting in args.settings:
        count, tokens = map(int, setting.split("x"))
        name = f"steered, {count} candidates of {tokens}"
        run(name, reward=args.reward, candidates=count, candidate_tokens=tokens)
    matching = np.interp(real, *curve.T, left=np.nan, right=np.nan)
    target("real words when steered, in percent", 100 * real, least=75)
    target("distinct words, over the matching temperature's", distinct / matching, least=1)


if __name__ == "__main__":
    main()
