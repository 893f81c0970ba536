"""How well `rewardcli train` learns, on hard cases and an easy one, beside untrained baselines.

    python benchmarks/reward_quality.py DATA WORK [RUN...] [--blocks N]

DATA is the reference data: nanogpt/, generators/trained/, corpora/, judged/ and detection/.
Datasets and rewards are kept in WORK. `detection` needs the reward of the `web` run, and
`parts:RUN` that of RUN. All runs take a few hours on two cores.

The probes here are made from text, by rules of their own, and share no code or text with the
negatives that `train` learns from.
"""

import argparse
import random
import re
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import detection
import numpy as np
import torch
from detection import opened, records
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from rewardcli import RewardDataConfig, prepare, reward_function, train_reward
from rewardcli.dataset.reader import open_dataset
from rewardcli.generation.request import keys_of
from rewardcli.progress import silent
from rewardcli.reward.boundary import inference
from rewardcli.reward.boundary.evidence import ALARMS
from rewardcli.reward.boundary.network import SOURCES
from rewardcli.reward.evaluation import Evaluation
from rewardcli.reward.examples import load_examples, spread
from rewardcli.reward.samplers import ROBUSTNESS, Drawer
from rewardcli.reward.statistics import LOG_P
from rewardcli.tokenization.chat import ChatEncoder

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAKESPEARE = "nanogpt/data/shakespeare_char"
CASES = {  # name: corpus, generator, samples a block, blocks
    "gsm8k": ("corpora/gsm8k_train.jsonl", SMOLLM, 2, 240),
    "web": ("corpora/web.jsonl", DISTILGPT2, 1, 600),
    "documents": ("corpora/web.jsonl", DISTILGPT2, 1, 600),
    "trained": (SHAKESPEARE, "generators/trained/ckpt.pt", 2, None),
    "easy": (SHAKESPEARE, "nanogpt/out-shakespeare-char/ckpt.pt", 2, None),
}
RUNS = {  # name: case, settings
    "gsm8k": ("gsm8k", {}),
    "web-no-model": ("web", {"model": "none"}),
    "web-no-flags": ("web", {}),
    "web": ("web", {"judge": GPT2}),
    "documents": ("documents", {"model": "none"}),
    "trained-no-model": ("trained", {"model": "none"}),
    "trained-no-flags": ("trained", {}),
    "trained": ("trained", {"judge": GPT2}),
    "easy-no-model": ("easy", {"model": "none"}),
    "easy": ("easy", {}),
    "classic": ("easy", {"recipe": "classic"}),
    "shuffled-labels": ("shuffled", {"model": "none"}),
}
PROBED = {"gsm8k", "web-no-flags", "web", "trained-no-flags", "trained", "easy"}
PROBLEMS, PASSAGES, JUNK_TEXTS = 100, 200, 100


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
        corpus = data / corpus
        if case == "gsm8k":  # with fewer validation rows, which take long
            sizes |= {"block_size": 346, "prompt_field": "question", "answer_field": "answer"}
            lines, corpus = corpus.read_text("utf-8").splitlines(keepends=True), work / "gsm8k"
            corpus.mkdir(parents=True, exist_ok=True)
            (corpus / "train.jsonl").write_text("".join(lines[: len(lines) * 9 // 10]), "utf-8")
            (corpus / "val.jsonl").write_text("".join(lines[-80:]), "utf-8")
        model = generator_of(data, case)
        prepare(RewardDataConfig(model, data_path=corpus, output_dir=folder, **sizes))
    return folder


def timed_training(folder, output, settings):
    """The result, its CPU seconds, and the peak of this process's memory in GB, as Linux has it."""
    began = time.process_time()
    result = train_reward(folder, output, overwrite=True, **settings)
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return result, time.process_time() - began, int(peak[1]) * 1024 / 1e9


def run(data, work, name):
    case, settings = RUNS[name]
    folder, output = dataset(data, work, case), work / f"reward-{name}"
    if name == "classic":
        settings = settings | {"model": generator_of(data, case)}
    with ProcessPoolExecutor(1, get_context("spawn")) as own_process:
        result, cpu, memory = own_process.submit(timed_training, folder, output, settings).result()
    m = result.metrics
    print(
        f"{name}: MSE {m.val_mse:.4f} (constant {m.constant_mse:.4f}), boundary error "
        f"{m.boundary_error:.1f} (constant {m.constant_boundary_error:.1f}), wins "
        f"{m.win_rate:.1%} of {result.samples['val']:,}, {result.seconds:.0f} s, {cpu:.0f} CPU s, "
        f"{memory:.2f} GB at the peak"
    )
    for title, rates in (("robustness", result.robustness), ("its own probes", m.probes)):
        print(f"  {title}:", ", ".join(f"{k} {v:.1%}" for k, v in rates.items() if v is not None))
    if name == "documents":
        endings(output, load_examples([open_dataset(folder)], "val", 10**9))
    if name in PROBED:
        reward, val = opened(output), load_examples([open_dataset(folder)], "val", 10**9)
        if result.judge:
            on_all_of(val, reward)
        if case == "gsm8k":
            answer_probes(name, reward, data)
            solutions(reward, data)
        else:
            junk(name, reward, val)
        if case == "web":
            passage_probes(name, reward, data, open_dataset(folder))


def wins(ours, theirs):
    return (np.mean(np.sign(ours - theirs)) + 1) / 2


def rivals(reward, rows, starts, scored_from):
    """Each row's score by the reward, and by the base model's log-probability after its start."""
    read = zip(reward.scorer.models.base(rows), starts, strict=True)
    return {
        "the reward": reward.scorer.scores(rows, starts=scored_from),
        "the base model's mean log p": np.array([v[start:, LOG_P].mean() for v, start in read]),
    }


def answer_scores(reward, pairs):
    """`rivals` for each question and answer."""
    chat = ChatEncoder(reward.card.chat_template, reward.tokenizer())

    def turn(question, answer):
        said = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return next(chat.turns(said, [1]))

    turns = [turn(*pair) for pair in pairs]
    starts = np.array([turn.prompt_length for turn in turns])
    return rivals(reward, [turn.ids for turn in turns], starts, starts)


def show_probes(name, kinds, scores):
    """`scores` holds the true texts, and then as many of each kind."""
    tables = {rival: values.reshape(1 + len(kinds), -1) for rival, values in scores.items()}
    ours = tables["the reward"]
    for i, kind in enumerate(kinds, start=1):
        cells = "; ".join(f"{rival} {wins(t[0], t[i]):.1%}" for rival, t in tables.items())
        means = f"{ours[0].mean():.3f} against {ours[i].mean():.3f}"
        print(f"  against {kind}, {ours.shape[1]} pairs: {cells}. Mean scores {means}")


def answer_probes(name, reward, data):
    """On GSM8K's test set. A wrong number is the right one plus 1 to 9."""
    rng, problems = random.Random(0), records(data / "corpora/gsm8k.jsonl")
    problems = [p for p in problems if re.search(r"#### \d+$", p["answer"])]
    problems = [problems[i] for i in spread(len(problems), PROBLEMS)]
    questions, answers = ([p[key] for p in problems] for key in ("question", "answer"))
    final, throughout = [], []
    for answer in answers:
        steps, right = answer.rsplit("#### ", 1)
        wrong = str(int(right) + rng.randint(1, 9))
        final.append(f"{steps}#### {wrong}")
        throughout.append(re.sub(rf"(?<![\d.,]){right}(?![.,]?\d)", wrong, answer))
    kinds = {
        "another question's answer": answers[1:] + answers[:1],
        "a wrong final number": final,
        "that number changed throughout": throughout,
    }
    pairs = [p for texts in (answers, *kinds.values()) for p in zip(questions, texts, strict=True)]
    show_probes(name, kinds, answer_scores(reward, pairs))


def solutions(reward, data):
    """One right and one wrong solution to each problem, by OpenAI's models, in GSM8K's format."""
    rng, chosen = random.Random(0), []
    for problem in records(data / "judged/gsm8k_solutions.jsonl"):
        sides = [[s for s in problem["solutions"] if s["correct"] == c] for c in (True, False)]
        if all(sides) and len(chosen) < 2 * PROBLEMS:
            chosen += [(problem["question"], rng.choice(side)) for side in sides]
    pairs = [(question, s["text"].replace("\nA: ", "\n#### ")) for question, s in chosen]
    is_right, source = (np.array([s[key] for _, s in chosen]) for key in ("correct", "source"))
    cells = []
    for rival, scores in answer_scores(reward, pairs).items():
        # The four systems differ in accuracy, so their style alone would win some pairs.
        within = [roc_auc_score(is_right[source == s], scores[source == s]) for s in set(source)]
        cells.append(f"{rival} {wins(scores[::2], scores[1::2]):.1%} ({np.mean(within):.2f})")
    title = f"right against wrong solutions, {len(pairs) // 2} pairs (AUROC within a system)"
    print(f"  {title}:", "; ".join(cells))


def passage_probes(name, reward, data, dataset):
    """On passages that the dataset lacks, cut at their middle word. Each is scored whole."""
    tokenizer = reward.tokenizer()
    rows = (row for split in dataset.splits.values() for row in split.natural.map())
    seen = "".join(map(tokenizer.decode, rows))
    texts = [r["text"] for r in records(data / "corpora/web.jsonl")][::10]
    texts = [t for t in texts if t.count(" ") >= 20 and t[:40] not in seen and t[-40:] not in seen]
    halves = []
    for i in spread(len(texts), PASSAGES):
        words = texts[i].split(" ")
        cut = len(" ".join(words[: len(words) // 2]))
        halves.append([tokenizer.encode(half) for half in (texts[i][:cut], texts[i][cut:])])
    firsts, seconds = map(list, zip(*halves, strict=True))
    pairs = list(zip(firsts * 2, seconds + seconds[1:] + seconds[:1], strict=True))
    # Both rows of a pair are cut to one length, which is at most a block.
    sizes = np.array([len(a) + len(b) for a, b in pairs]).reshape(2, -1).min(0)
    sizes = np.tile(sizes.clip(max=reward.scorer.block_size), 2)
    rows = [np.concatenate(pair)[:size] for pair, size in zip(pairs, sizes, strict=True)]
    starts = np.array([len(first) for first, _ in pairs])
    scores = rivals(reward, rows, starts, 0 * starts)
    show_probes(name, ["another passage's second half"], scores)


def on_all_of(val, reward):
    """The reward's figures beside two baselines, since `train` may read only part of the split."""
    rows, models = [*val.natural.ids, *val.samples.ids], reward.scorer.models
    scores = reward.scorer.scores(rows)
    own = Evaluation(val, scores[val.blocks :], scores[: val.blocks]).metrics(0.5)
    print(f"  on all {val.blocks:,} blocks: MSE {own.val_mse:.4f}, wins {own.win_rate:.1%}")

    judge, base = (np.stack(model(rows))[..., LOG_P] for model in (models.judge, models.base))
    assessed = inference.assess(list((judge - base)[..., None]), torch.ones(1), val.block_size)
    scores = np.array([chances.mean() for chances, *_ in assessed])
    m = Evaluation(val, scores[val.blocks :], scores[: val.blocks]).metrics(0.5)
    print(f"  untrained, log p(judge) - log p(base): MSE {m.val_mse:.4f}, wins {m.win_rate:.1%}")

    # This one is fitted to validation pairs themselves, each half predicting the other.
    sums = np.stack([judge.sum(1), base.sum(1)], 1)
    gaps, signs = sums[val.samples.block] - sums[val.blocks :], []
    halves = np.array_split(gaps, 2)
    for fitted, tested in (halves, halves[::-1]):
        sides = np.arange(2 * len(fitted)) < len(fitted)
        line = LogisticRegression(fit_intercept=False).fit(np.r_[fitted, -fitted], sides)
        signs += list(np.sign(line.decision_function(tested)))
    print(f"  a regression on the two models' sums: wins {wins(np.array(signs), 0):.1%}")
    return own


def spoiled(reward, natural):
    """Junk of each kind that is made from those rows, and cut to their length."""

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
    tokenizer, size = reward.tokenizer(), natural.shape[1]
    return {
        kind: [tokenizer.encode_special(spoil(tokenizer.decode(row)))[:size] for row in natural]
        for kind, spoil in kinds.items()
    }


def junk(name, reward, val):
    natural = val.natural.ids[spread(val.blocks, JUNK_TEXTS)]
    own, cells = reward.scorer.scores(natural), []
    for kind, rows in spoiled(reward, natural).items():
        rate = wins(own, reward.scorer.scores(rows))
        cells.append(f"{kind} {rate:.1%}")
    print(f"  natural text beats junk, of {len(natural)}:", "; ".join(cells))


def parts(work, name):
    """What each part of a trained reward earns: the figures with that part switched off."""
    reward = opened(work / f"reward-{name}")
    val = load_examples([open_dataset(work / f"data-{RUNS[name][0]}")], "val", 10**9)
    scorer, few = reward.scorer, spread(val.blocks, JUNK_TEXTS)
    lots = {"natural": val.natural.ids, "samples": val.samples.ids}
    lots |= spoiled(reward, val.natural.ids[few])
    for sampler in ROBUSTNESS[::2] if (base := reward.models.base) else ():
        drawer = Drawer(base.generator, base.vocab_size)
        lots[sampler.name] = drawer.draw(val.natural, few, sampler, keys_of(0, few), silent).ids
    weighed = {kind: scorer.evidence(list(rows), [0] * len(rows)) for kind, rows in lots.items()}
    print(f"{name}: part left out | MSE | wins |", " | ".join(list(lots)[2:]))
    for part in ("nothing", *SOURCES[1:], *ALARMS):
        prior = scorer.net.prior * torch.tensor([p != part for p in (*SOURCES, *ALARMS)])

        def scores(evidence, prior=prior):
            assessed = inference.assess(evidence, prior, val.block_size, scorer.net.memories)
            return np.array([chances.mean() for chances, *_ in assessed])

        natural, samples, *others = map(scores, weighed.values())
        m = Evaluation(val, samples, natural).metrics(0.5)
        cells = (f"{wins(natural[few], o):.0%} at {o.mean():.2f}" for o in others)
        print(f"  {part} | {m.val_mse:.4f} | {m.win_rate:.1%} |", " | ".join(cells))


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


def main():
    names = [*RUNS, "detection", "parts:easy", "parts:easy-no-model", "parts:web"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("runs", nargs="*", default=names, help=f"of {', '.join(names)}")
    parser.add_argument("--blocks", type=int, help="of the character cases, in place of all")
    args = parser.parse_args()
    CASES.update({case: (*CASES[case][:3], args.blocks) for case in ("trained", "easy")})
    for name in args.runs:
        if name == "detection":
            detection.run(args.data, args.work)
        elif name.startswith("parts:"):
            parts(args.work, name.removeprefix("parts:"))
        else:
            run(args.data, args.work, name)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
