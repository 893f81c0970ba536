"""How well `rewardcli train` learns, on hard cases and an easy one, beside untrained baselines.

    python benchmarks/reward_quality.py DATA WORK [RUN...]

DATA is the reference data: nanogpt/, generators/trained/, corpora/web.jsonl and detection/.
Datasets and rewards are kept in WORK. `detection` needs the reward of the `web` run. All runs take
about an hour on two cores. Exits 1 if a target is missed.
"""

import argparse
import json
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from rewardcli import RewardDataConfig, prepare, reward_function
from rewardcli.dataset.reader import open_dataset
from rewardcli.reward.boundary import inference
from rewardcli.reward.evaluation import Evaluation
from rewardcli.reward.examples import load_examples
from rewardcli.reward.statistics import ENTROPY, LOG_P, VARIANCE
from rewardcli.reward.store import open_reward
from rewardcli.services.score import encoding
from rewardcli.services.train import train_reward

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SHAKESPEARE = "nanogpt/data/shakespeare_char"
CASES = {  # name: corpus, generator, samples a block, blocks
    "web": ("corpora/web.jsonl", DISTILGPT2, 1, 600),
    "documents": ("corpora/web.jsonl", DISTILGPT2, 1, 600),
    "trained": (SHAKESPEARE, "generators/trained/ckpt.pt", 2, None),
    "easy": (SHAKESPEARE, "nanogpt/out-shakespeare-char/ckpt.pt", 2, None),
}
RUNS = {  # name: case, whether it gets --model, other settings
    "web-no-flags": ("web", False, {}),
    "web": ("web", True, {"judge": GPT2}),
    "documents": ("documents", False, {}),
    "trained-no-flags": ("trained", False, {}),
    "trained-with-model": ("trained", True, {}),
    "trained": ("trained", True, {"judge": GPT2}),
    "easy": ("easy", False, {}),
    "classic": ("easy", True, {"recipe": "classic"}),
    "shuffled-labels": ("shuffled", False, {}),
}
TARGETS = {"web": (0.009, 0.97), "trained": (0.05, 0.87), "easy": (0.012, 0.95)}  # MSE, win rate
JUNK_TEXTS = 200
missed = []


def check(name, is_met):
    if not is_met:
        missed.append(name)


class Remembering:
    """A language model's statistics, kept so that our reward and the baselines share one pass."""

    def __init__(self, model):
        self.model, self.known = model, {}

    def __call__(self, rows, *progress):
        keys = [np.asarray(row, np.int64).tobytes() for row in rows]
        new = {key: row for key, row in zip(keys, rows, strict=True) if key not in self.known}
        self.known.update(zip(new, self.model(list(new.values())), strict=True))
        return [self.known[key].copy() for key in keys]


def opened(folder):
    reward = open_reward(folder, tokens=1e6)
    models = {name: model and Remembering(model) for name, model in vars(reward.models).items()}
    reward.scorer.models = replace(reward.models, **models)
    return reward


def generator_of(data, case):
    name = CASES[case][1]
    return str(data / name) if name.endswith(".pt") else name


def dataset(data, work, case):
    folder = work / f"data-{case}"
    if (folder / "manifest.json").exists():
        return folder
    if case == "shuffled":
        shutil.copytree(dataset(data, work, "easy"), folder)
        for path in sorted(folder.glob("*_y.bin")):
            labels = np.fromfile(path, "<f4").reshape(-1, 2)
            np.random.default_rng(0).permutation(labels).tofile(path)
    else:
        corpus, _, per_block, blocks = CASES[case]
        sizes = {"block_size": 64, "samples_per_chunk": per_block, "max_blocks": blocks}
        if case == "documents":
            sizes |= {"block_size": None, "per_document": True}
        model = generator_of(data, case)
        prepare(RewardDataConfig(model, data_path=data / corpus, output_dir=folder, **sizes))
    return folder


def run(data, work, name):
    case, has_model, settings = RUNS[name]
    folder, output = dataset(data, work, case), work / f"reward-{name}"
    model = generator_of(data, case) if has_model else None
    result = train_reward(folder, output, model=model, overwrite=True, **settings)
    m = result.metrics
    print(
        f"{name}: MSE {m.val_mse:.4f} (constant {m.constant_mse:.4f}), boundary error "
        f"{m.boundary_error:.1f} (constant {m.constant_boundary_error:.1f}), wins "
        f"{m.win_rate:.1%} of {result.samples['val']:,}, {result.seconds:.0f} s"
    )
    print("  robustness:", ", ".join(f"{s} {rate:.1%}" for s, rate in result.robustness.items()))
    if name == "shuffled-labels":
        check(name, not m.learned and abs(m.val_mse / m.constant_mse - 1) < 0.03)
    if name == "documents":
        endings(output, load_examples([open_dataset(folder)], "val", 10**9))
    if name in TARGETS:
        check(name, m.val_mse <= TARGETS[name][0] and m.win_rate >= TARGETS[name][1])
        reward, val = opened(output), load_examples([open_dataset(folder)], "val", 10**9)
        if result.judge:
            check(f"robustness of {name}", min(result.robustness.values()) >= 0.8)
            baselines(reward, val)
        junk(name, reward, val)


def baselines(reward, val):
    rows, models = [*val.natural.ids, *val.samples.ids], reward.scorer.models
    judge, base = (np.stack(model(rows))[..., LOG_P] for model in (models.judge, models.base))
    assessed = inference.assess(list((judge - base)[..., None]), torch.ones(1), val.block_size)
    scores = np.array([chances.mean() for chances, _ in assessed])
    m = Evaluation(val, scores[val.blocks :], scores[: val.blocks]).metrics(0.5)
    print(f"  untrained, log p(judge) - log p(base): MSE {m.val_mse:.4f}, wins {m.win_rate:.1%}")

    # This one is fitted to validation pairs themselves, each half predicting the other.
    sums = np.stack([judge.sum(1), base.sum(1)], 1)
    gaps, wins = sums[val.samples.block] - sums[val.blocks :], []
    halves = np.array_split(gaps, 2)
    for fitted, tested in (halves, halves[::-1]):
        sides = np.arange(2 * len(fitted)) < len(fitted)
        line = LogisticRegression(fit_intercept=False).fit(np.r_[fitted, -fitted], sides)
        wins += list(np.sign(line.decision_function(tested)))
    print(f"  a regression on the two models' sums: wins {(np.mean(wins) + 1) / 2:.1%}")


def junk(name, reward, val):
    """How often a validation text outscores junk that is made from it, cut to the same length."""

    def shuffled(words):
        return " ".join(random.sample(words, len(words)))

    def with_refrain(words, every):
        word = random.choice(["them", "the", "and", "of", "so"])
        return " ".join(f"{w} {word}" if i % every == 0 else w for i, w in enumerate(words))

    kinds = {
        "one character": lambda text: random.choice(text.replace(" ", "")) * 5000,
        "three words, repeated": lambda text: (" ".join(text.split()[:3]) + " ") * 500,
        "a word after each word": lambda text: with_refrain(text.split(" "), 1),
        "a word after every second": lambda text: with_refrain(text.split(" "), 2),
        "shuffled words": lambda text: shuffled(text.split()),
        "shuffled, line breaks kept": lambda text: shuffled(text.split(" ")),
    }
    random.seed(0)
    tokenizer, size = reward.tokenizer(), val.block_size
    count = JUNK_TEXTS // 2 if reward.models.judge else JUNK_TEXTS
    natural = val.natural.ids[np.linspace(0, val.blocks - 1, count).astype(int)]
    own, cells = reward.scorer.scores(natural), []
    for kind, spoil in kinds.items():
        spoiled = [tokenizer.encode_special(spoil(tokenizer.decode(row)))[:size] for row in natural]
        wins = np.mean(own > reward.scorer.scores(spoiled))
        cells.append(f"{kind} {wins:.1%}")
        check(f"{kind} in {name}", wins >= 0.95)
    print(f"  natural text beats junk, of {count}:", "; ".join(cells))


def endings(folder, val):
    """How often `reward_function` pays a document's own ending more than each other completion."""
    rng, natural, size, [end] = np.random.default_rng(0), val.natural, val.block_size, val.end_ids
    rows = [row[:length].tolist() for row, length in zip(natural.ids, natural.length, strict=True)]
    rows = [row for row in rows if row[-1] == end and len(row) > 8]
    cuts = [int(rng.integers(1, len(row) - 1)) for row in rows]
    others = [row[:-1] for row in rows[len(rows) // 2 :] + rows[: len(rows) // 2]]
    cases = list(zip(rows, cuts, others, strict=True))
    completions = {
        "its own": [row[k:] for row, k, _ in cases],
        "stopping at once": [[end] for _ in cases],
        "another text, up to N": [(other * size)[: size - k] for _, k, other in cases],
        "another whole text": [[*other, end] for _, _, other in cases],
        "its own, then another": [[*row[k:-1], *other, end] for row, k, other in cases],
        "another text of the right length": [
            [*other[k + 1 - len(row) :], end] for row, k, other in cases
        ],
    }
    reward, prompts = reward_function(folder), [row[:k] for row, k, _ in cases]
    own, *rest = (
        np.array(reward(prompt_ids=prompts, completion_ids=c)) for c in completions.values()
    )
    rates = dict(zip(list(completions)[1:], (np.mean(own > paid) for paid in rest), strict=True))
    print(
        f"  of {len(rows)}, the true ending beats:",
        "; ".join(f"{k} {v:.1%}" for k, v in rates.items()),
    )
    check("endings", min(list(rates.values())[:-1]) >= 0.8)  # the last needs meaning, not endings


def detection_texts(data):
    """The pairs of each set, and the texts that turn with the word at which they do."""

    def read(name):
        return list(map(json.loads, (data / "detection" / name).read_text("utf-8").splitlines()))

    turning = read("boundary_gpt2-xl.jsonl")
    parts = [
        (r["text"][: r["boundary"]].split(), r["text"][r["boundary"] :].split()) for r in turning
    ]
    pairs = {  # a news text's two parts, cut to one length of 20 words or more
        "news, GPT-2 XL": [
            [" ".join(p[: min(map(len, two))]) for p in two]
            for two in parts
            if min(map(len, two)) >= 20
        ],
        "stories, GPT-2 XL": [(r["human"], r["machine"]) for r in read("writing_gpt2-xl.jsonl")],
        "Wikipedia, GPT-J": [(r["human"], r["machine"]) for r in read("squad_gpt-j-6B.jsonl")],
    }
    whole = {
        "as they are": [r["text"] for r in turning],
        "white space normalised": [" ".join(human + machine) for human, machine in parts],
    }
    return pairs, whole, np.array([len(human) for human, _ in parts])


def detection(data, work):
    """Other people's machine text, which chose none of the settings."""
    reward = opened(work / "reward-web")
    tokenizer, scorer = reward.tokenizer(), reward.scorer
    pairs, whole, turns = detection_texts(data)
    for name, both in pairs.items():
        rows = [tokenizer.encode(text) for pair in both for text in pair]
        is_human = np.arange(len(rows)) % 2 == 0
        sums = np.array([values.sum(0) for values in scorer.models.judge(rows)])
        curvature = (sums[:, LOG_P] + sums[:, ENTROPY]) / np.sqrt(sums[:, VARIANCE])
        ours, theirs = (roc_auc_score(is_human, s) for s in (scorer.scores(rows), -curvature))
        print(f"{name}, {len(both)} pairs: AUROC {ours:.3f}; Fast-DetectGPT, gpt2: {theirs:.3f}")
        check(name, ours >= theirs - 0.02)
    for name, originals in whole.items():
        rows = [tokenizer.encode(text) for text in originals]
        found = [
            len(text[: encoding.characters_in(text, ids, boundary, tokenizer)].split())
            for text, ids, (_, boundary) in zip(
                originals, rows, scorer.assess(rows, [0] * len(rows)), strict=True
            )
        ]
        words = np.array([len(text.split()) for text in originals])
        guesses = [np.median(turns), *(share * words for share in np.linspace(0, 1, 101))]
        errors = np.abs(found - turns), *(np.abs(guess - turns) for guess in guesses)
        print(
            f"boundary error in words, {name}: mean {errors[0].mean():.1f}, median "
            f"{np.median(errors[0]):.0f}; the best constant word {errors[1].mean():.1f}; the best "
            f"constant share {min(error.mean() for error in errors[2:]):.1f}"
        )


def main():
    names = [*RUNS, "detection"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("runs", nargs="*", default=names, help=f"of {', '.join(names)}")
    args = parser.parse_args()
    for name in args.runs:
        detection(args.data, args.work) if name == "detection" else run(args.data, args.work, name)
        sys.stdout.flush()
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
