"""`tune` beside its control, plain fine-tuning for the same time.

python benchmarks/tune.py CASE MODEL DATA [--seeds 1 2 3] [--minutes N] [--count N] [--work DIR]

CASE is one of CASES. The table gives each output's measures on the validation split, with other
prompts and random numbers than its own verdict had. The control is written whatever its verdict.
With --unseen, that many tokens at the start of val.bin are left out, since they chose settings.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from common import target

import rewardcli
from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import open_generator
from rewardcli.models.loading import open_base_model
from rewardcli.ngrams import repeats
from rewardcli.quality.trial import Entrant, Trial
from rewardcli.quality.verdict import decide
from rewardcli.services.arguments import CompareOptions
from rewardcli.services.compare_inputs import choose_passages, load_source
from rewardcli.services.discovery import find_pair

# The minutes, the flags, and the width in tokens of the repeats that are counted.
CASES = {
    "undertrained": (3, {"temperature": 0.8, "top_k": 200}, 10),
    "characters": (5, {"temperature": 0}, 10),
    "web": (30, {"temperature": 0}, 4),
    "distilled": (20, {}, 4),  # with --judge
    "answers": (10, {"prompt_field": "question", "answer_field": "answer"}, None),  # time alone
}


def without_start(data, tokens, folder):
    shutil.copytree(data, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    np.fromfile(data / "val.bin", "<u2")[tokens:].tofile(folder / "val.bin")
    return folder


def repeated(rows, cuts, width):
    """The share of new tokens that end an n-gram which their row has held before."""
    flags = repeats(np.stack(rows) + 1, width)
    return flags[np.arange(flags.shape[1]) >= cuts[:, None]].mean()


def timed(model, data, folder, minutes, **flags):
    began, used = time.monotonic(), time.process_time()
    result = rewardcli.tune(model, data, folder, minutes=minutes, **flags)
    seconds = result.seconds if result.up_to_date else time.monotonic() - began
    paid = [r.number for r in result.rounds if r.reward_weight]
    taught = [r.number for r in result.rounds if r.judge_weight]
    losses = [f"{model.val_loss:.3f}" for model in result.comparison.models]
    print(
        f"{folder.name}: {seconds:.0f} s ({time.process_time() - used:.0f} of CPU), "
        f"{sum(r.steps for r in result.rounds):,} steps in {len(result.rounds)} rounds, the reward "
        f"in {paid}, distillation in {taught}, kept {result.kept_share:.0%} of round "
        f"{result.kept_round}. On "
        f"{result.comparison.prompts} prompts, loss {' to '.join(losses)}: {result.verdict}. "
        f"{result.reason}"
    )
    target("percent off its time", abs(100 * seconds / (60 * minutes) - 100), most=10)
    training = sum(r.training_seconds for r in result.rounds)
    target("percent of its time in training", 100 * training / (60 * minutes), least=50)
    return result


def judge(args, data, flags, width, runs):
    model = open_base_model(args.model)
    options = CompareOptions(models=[args.model], data=data, seed=0, **flags)
    source = load_source(find_pair(model, data, options).corpus, options, [model])
    (passages,), _ = choose_passages(
        source, [model], [source.tokenizer], 3 * model.parameters(), options, args.count
    )
    sampling = Sampling.of(options, source.tokenizer.vocab_size)
    trial = Trial(passages, source.splits["train"], sampling, seed=0)

    def figures(name, loss, rows, estimates):
        found = loss, repeated(rows, passages.cuts, width), estimates["distinct_words"].value
        print("| {} | {:.3f} | {:.2%} | {:.1%} |".format(name, *found), flush=True)
        return found

    def measure(name, path, stream):
        entrant = Entrant(name, open_generator(open_base_model(path), 1e9), passages, stream)
        found = trial.measure(entrant)
        return (
            entrant,
            found,
            figures(name, found.loss.per_token.value, found.rows, found.estimates),
        )

    def verdict(ours, theirs):
        trial.match(*ours[:2], theirs[1])
        trial.match(*theirs[:2], ours[1])
        found = decide(ours[1], trial.baseline(theirs[1]))
        print(f"{ours[0].name} against {theirs[0].name}: {found.outcome}. {found.reason}")
        return found.outcome

    print(f"| {len(passages):,} prompts | loss | repeated {width}-grams | distinct words |")
    figures("the corpus", np.nan, passages.rows, trial.corpus.estimates)
    base = measure("base", args.model, 0)
    for seed, (tuned, control) in runs.items():
        plain = measure(f"control {seed}", control.output_dir, 1)
        ours = measure(f"tuned {seed}", tuned.output_dir, 2)
        verdict(plain, base)
        verdicts = verdict(ours, base), verdict(ours, plain)
        loss, words = np.divide(ours[2][::2], base[2][::2])
        if args.case == "distilled":
            target("worse than the base model", verdicts[0] == "worse", most=0)
        else:
            target("better than the base model", verdicts[0] == "better", least=1)
        target("worse than the control", verdicts[1] == "worse", most=0)
        if args.case == "undertrained":
            target("fall in validation loss, in percent", 100 * (1 - loss), least=6)
        elif args.case == "distilled":
            for name, other in (("the control", plain), ("the base model", base)):
                target(
                    f"percent below {name}'s loss", 100 * (1 - ours[2][0] / other[2][0]), least=3
                )
        elif args.case == "characters":
            target("better than the control", verdicts[1] == "better", least=1)
            target("repeated 10-grams, in percent", 100 * ours[2][1], most=0.6)
            target("distinct words over the base model's", words, least=2)
            target("rise in validation loss, in percent", 100 * (loss - 1), most=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--control-minutes", type=float, help="The default is --minutes.")
    parser.add_argument("--judge", help="The control has none.")
    parser.add_argument("--count", type=int, help="The prompts of the table.")
    parser.add_argument("--unseen", type=int, default=0)
    parser.add_argument("--work", type=Path, help="Finished runs in this folder are used again.")
    args = parser.parse_args()
    minutes, flags, width = CASES[args.case]
    work, data = args.work or Path(tempfile.mkdtemp()), args.data
    if args.unseen:
        data = without_start(data, args.unseen, work / f"data-{args.unseen}")

    def run(side, seed, given, **more):
        folder = work / f"{args.case}-{side}-{seed}"
        return timed(
            args.model, data, folder, given or args.minutes or minutes, seed=seed, **flags, **more
        )

    runs = {
        seed: (
            run("tuned", seed, None, judge=args.judge),
            width and run("control", seed, args.control_minutes, reward_weight=0, keep="best"),
        )
        for seed in args.seeds
    }
    if width:
        judge(args, data, flags, width, runs)


if __name__ == "__main__":
    main()
