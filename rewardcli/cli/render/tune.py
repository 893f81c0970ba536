"""What `tune` shows: a line as each round ends, then the rounds, the measures and the verdict."""

from itertools import groupby

from rich.text import Text

from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.compare import STYLES, labels, setup, show_measures, show_samples
from rewardcli.cli.render.output import Output, facts, plain, table
from rewardcli.errors import command
from rewardcli.services.tune.choice import Round
from rewardcli.services.tune.run import TuneResult
from rewardcli.units import duration

_OUTCOMES = {"best": "the best so far", "continued": "no new best", "undone": "undone"}
_SHARES = ("distinct_words", "repetition", "detector")


def _update(finished: Round) -> str:
    if finished.judge_weight:
        return "distilling the judge"
    return "with the reward" if finished.reward_weight else "plain fine-tuning"


def show_round(out: Output, bar: Bar, finished: Round) -> None:
    bar.clear()
    steps = f"{finished.steps:,} step{'s' * (finished.steps != 1)}"
    line = Text.assemble(
        f"Round {finished.number} ({_update(finished)}, {steps}, {duration(finished.seconds)}): ",
        (finished.verdict, STYLES[finished.verdict]),
        f" against the base model; {_OUTCOMES[finished.outcome]}.",
    )
    out.stderr.print(line, soft_wrap=True)


def show_tuning(out: Output, result: TuneResult) -> None:
    notes, report = list(result.notes), result.comparison
    if result.up_to_date:
        notes.append(f"{result.output_dir} already holds this run. Add --overwrite to repeat it.")
    elif result.resumed_rounds:
        notes.append(f"The run went on from round {result.resumed_rounds} of an unfinished one.")
    out.remarks(result.warnings, notes)
    time = duration(result.seconds)
    if training := sum(r.training_seconds or 0 for r in result.rounds):
        time += f", of which {duration(training)} in training"
    out.show(facts([*setup(report), ("Time", time)]), "")
    if result.rounds:
        _show_rounds(out, result)
    show_samples(out, report)
    out.show(Text("On the validation split", "bold"))
    show_measures(out, report)
    verdict = f"Verdict: {result.verdict}.", f"bold {STYLES[result.verdict]}"
    out.show(Text.assemble(verdict, " ", plain(result.reason)))
    if result.kept_round:
        out.next(command("generate", "--model", result.output_dir, *result.generate_flags))
    out.show(plain(f"{result.output_dir} holds {_written(result)}", "bold"))
    out.json(result)


def _written(result: TuneResult) -> str:
    if not result.kept_round:
        hint = " With --keep best, a run writes the tuned ones whatever the verdict."
        return "the base model's weights." + hint * (len(result.comparison.models) > 1)
    if result.kept_share < 1:
        return (
            f"tuned weights: {result.kept_share:.0%} of round {result.kept_round}'s change, since "
            "all of it raised the validation loss."
        )
    return f"the tuned weights of round {result.kept_round}."


def _show_rounds(out: Output, result: TuneResult) -> None:
    names = labels(result.comparison)
    shares = [name for name in _SHARES if name in result.base_measures]
    figures = ["Loss", *(names[name].removesuffix("'s accuracy") for name in shares)]
    rounds = table("Round", "Steps", *figures, "Verdict", "", right=["Round", "Steps", *figures])
    rows = [("base", "", result.base_measures, Text(), "")] + [
        (
            str(r.number),
            f"{r.steps:,}",
            r.measures,
            Text(r.verdict, STYLES[r.verdict]),
            "undone" if r.outcome == "undone" else "best" * (r.number == result.best_round),
        )
        for r in result.rounds
    ]
    for name, steps, measures, verdict, mark in rows:
        cells = ["not finite", *[""] * len(shares)]
        if measures:
            cells = [f"{measures['val_loss']:.3f}", *(f"{measures[s]:.1%}" for s in shares)]
        rounds.add_row(name, steps, *cells, verdict, mark)
    out.show(Text("On the text that was held out for the checks", "bold"), rounds, "")
    for (update, why), group in groupby(result.rounds, lambda r: (_update(r), r.why)):
        first, *rest = (r.number for r in group)
        which = f"Rounds {first} to {rest[-1]}" if rest else f"Round {first}"
        out.show(plain(f"{which}: {update}" + (f", since {why}." if why else ".")))
    out.show("")
