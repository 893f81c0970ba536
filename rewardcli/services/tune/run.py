"""Runs the rounds within the time allowed, gives the verdict, and publishes the model."""

import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import cast

from pydantic import TypeAdapter

from rewardcli import publish
from rewardcli.corpus.shard import usable_cores
from rewardcli.errors import ConfigurationError, ModelError
from rewardcli.metrics import check_tensorboard, logging_to
from rewardcli.models.runtime import is_out_of_memory, pick_device, using_threads
from rewardcli.models.side_files import write_what_was_taught
from rewardcli.models.trainable import Weights
from rewardcli.options import DrawOptions
from rewardcli.quality.verdict import LOSS, Outcome, decide
from rewardcli.services.api import public
from rewardcli.services.arguments import TuneOptions
from rewardcli.services.compare import Comparison, comparison_of
from rewardcli.services.inputs import check, tokenizer_flags
from rewardcli.services.tune.budget import Budget, Sizes
from rewardcli.services.tune.choice import Round
from rewardcli.services.tune.folder import Saved, TuneFolder, claiming
from rewardcli.services.tune.job import Job, open_job
from rewardcli.services.tune.ranks import Ranks, joining
from rewardcli.services.tune.rounds import LOT_STEPS, Tuner, values_of
from rewardcli.torchrun import local_rank, rank_threads

_SHOWN = 3
_ROOM = 1.15  # over the minutes needed, since the next trial may come out slower
_MOST_OF_A_ROUND = 0.85  # the loss rises mostly in the last stretch, and the gains come earlier
_DECODING = {"bos", "chat_template", "tokenization", "tokenizer_path", "tokenizer_options"}
_DECODING |= {one.name for one in fields(DrawOptions)}


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    output_dir: Path
    model: str
    model_sha256: str
    verdict: Outcome
    """`compare`'s, on the tuned weights, whether or not they were written."""
    reason: str
    kept_round: int
    """The round whose weights were written. 0 is the base model."""
    kept_share: float = 1.0
    """Of that round's change to the base model's weights."""
    best_round: int
    """The round that led on the held-out text."""
    rounds: tuple[Round, ...]
    base_measures: dict[str, float]
    """On the held-out text, as those of the rounds are."""
    comparison: Comparison
    """On the validation split: the base model, the tuned one, and most of it if that was tried."""
    generate_flags: tuple[str, ...]
    """With these, `generate` decodes as the model was tuned to."""
    seconds: float
    resumed_rounds: int = 0
    up_to_date: bool = False
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


_RESULT = TypeAdapter(TuneResult)


def run(options: TuneOptions) -> TuneResult:
    """Tune `model` on `data`, and write it to `output_dir` in the format that it was read in.

    The keywords are the flags of `rewardcli tune`.
    """
    check(options)
    budget, folder = Budget(options.minutes), Path(options.output_dir)
    check_tensorboard(Path(options.tensorboard) if options.tensorboard else None)
    device = pick_device(options.device, local_rank())
    with joining(device) as ranks, ExitStack() as stack:
        job = open_job(options, device, budget.check_flops)
        stack.enter_context(using_threads(rank_threads(options.threads, usable_cores())))
        _refuse_to_replace_inputs(job, folder)
        out = None
        if ranks.leads:
            out = stack.enter_context(claiming(folder, job.identity, options.overwrite))
        if finished := ranks.agreed(lambda: out and out.finished):
            if out:
                out.tidy()
            return replace(_RESULT.validate_python(finished), output_dir=folder, up_to_date=True)
        try:
            return _tune(job, ranks, out, budget)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise ModelError(
                f"There is not enough memory to tune {job.model.name}.",
                "Tuning holds about 40 bytes for each parameter, and the activations of a step. "
                "Lower --batch-tokens, or use a smaller model.",
            ) from error


tune = public("tune", TuneOptions, run)


def _tune(job: Job, ranks: Ranks, out: TuneFolder | None, budget: Budget) -> TuneResult:
    """Only rank 0 has `out`."""
    options, progress = job.options, job.options.progress
    network = job.model.trainable(job.device)

    def write_model(folder: Path) -> None:
        job.model.save(network.model, folder)
        template = job.source.rows.template if job.source.rows else None
        write_what_was_taught(folder, job.source.tokenizer, template, job.text.stops)

    tuner, saved, sizes, needed = Tuner(job, network, ranks, budget), None, None, 0.0
    if out:  # Writing the base model first shows, before the work, that the result can be written.
        progress("Checking the output folder", 0, 0)
        with budget.timing("writing"), publish.new_stage(Path(options.output_dir)) as stage:
            write_model(stage)
            names = publish.files_in(stage)
        saved = out.unfinished(names)
        sizes, needed = tuner.plan()
    saved, needed = ranks.agreed(lambda: (saved, needed))
    if options.minutes and options.minutes < needed and not saved:
        raise ConfigurationError(
            f"--minutes {options.minutes:g} is too short for {job.model.name} on this machine: "
            "its checks and verdict would take most of the time.",
            f"Give --minutes {math.ceil(_ROOM * needed)} or more.",
        )
    if out and sizes:
        if saved:  # The checks must stay as they were. Release 0.2 made them in full.
            whole = Sizes(job.new_tokens, sizes.verdict, len(job.checked), samples=True)
            sizes = replace(whole, **saved.state.get("sizes", {}))
        else:
            out.begin()
        tuner.measure_base(sizes)
    if saved:
        tuner.resume([Round(**record) for record in saved.rounds], saved.state)
        budget.resume(saved.seconds)
    resumed, saved = len(tuner.rounds), None  # it holds several copies of the weights

    with ExitStack() as stack:
        board = Path(options.tensorboard) if options.tensorboard else None
        log = stack.enter_context(logging_to(out.log, board, tuner.steps)) if out else None
        while left := options.rounds - len(tuner.rounds):
            trained = sum(r.training_seconds or r.seconds for r in tuner.rounds)
            if not (seconds := ranks.agreed(partial(budget.next_round, left, trained))):
                break
            finished = tuner.run_round(*seconds, log or (lambda *_: None))
            if out and log:
                held_out = {f"held_out/{name}": x for name, x in finished.measures.items()}
                log(tuner.steps, {"round": finished.number, **held_out})
                progress("Saving the round", 0, 0)
                with budget.timing("saving"):
                    records = list(map(asdict, tuner.rounds))
                    out.save(Saved(records, budget.now(), tuner.state_dict()))
                if options.on_round:
                    options.on_round(finished)

    result = None
    if out:
        result, weights = _conclude(job, tuner, budget)
        result = replace(result, resumed_rounds=resumed, warnings=(*out.warnings, *result.warnings))
        progress("Writing the model", 0, 0)
        network.assign(weights)
        out.publish(write_model, _RESULT.dump_python(result, mode="json"))
    return ranks.agreed(lambda: cast(TuneResult, result))


def _refuse_to_replace_inputs(job: Job, folder: Path) -> None:
    for model in filter(None, [job.model, job.judge]):
        # A file may be a link that lies in the folder, or one that leads into it.
        homes = {
            h for path in model.files() for h in (path.parent.resolve(), path.resolve().parent)
        }
        if folder.resolve() in homes:
            raise ConfigurationError(
                f"{folder} holds {model.name}, and tune never changes a model that it reads.",
                "Choose another --output-dir.",
            )


def _conclude(job: Job, tuner: Tuner, budget: Budget) -> tuple[TuneResult, Weights]:
    """`compare`'s verdict on the round that --keep chooses, and the weights to write."""
    options, referee, baseline = job.options, tuner.final, tuner.final.baseline
    number, weights, share = tuner.best_round, tuner.best, 1.0
    if options.keep == "last" or not number:
        number, weights = tuner.last_round, tuner.last
    named, has_time = [(job.model.name, baseline.base)], partial(budget.can_measure, 0.6)
    if number:
        named.append((f"round {number}", referee.matched(weights, 1, has_time)))
        verdict = decide(named[1][1], baseline)
        # The checks can only guess at the loss on unseen text. If that is the round's one fault,
        # weights a little nearer the base model's are tried too.
        faults = [name for name, change in verdict.changes.items() if change == "worse"]
        is_near = faults == [LOSS] and "better" in verdict.changes.values()
        if is_near and options.keep == "auto" and budget.can_measure():
            share = _MOST_OF_A_ROUND
            weights = [old.lerp(new, share) for old, new in zip(tuner.base, weights, strict=True)]
            named.append((f"{share:.0%} of round {number}", referee.matched(weights, 2, has_time)))
    each = [referee.passages] * len(named)
    comparison = comparison_of(
        referee.trial, baseline, named, each, job.leaked, job.source, job.judge, _SHOWN
    )
    tuned = comparison.models[-1]
    if not number or (options.keep == "auto" and tuned.verdict not in ("better", "trade-off")):
        number, weights, share = 0, tuner.base, 1.0
    elif tuned.temperature:
        options = replace(options, temperature=tuned.temperature)

    warnings = list(comparison.warnings)
    if options.minutes and tuner.steps < min(LOT_STEPS, options.steps or LOT_STEPS):
        warnings.append(
            f"--minutes {options.minutes:g} left time for only {tuner.steps} steps, which is too "
            "few to learn much. Allow more time."
        )
    result = TuneResult(
        output_dir=Path(options.output_dir),
        model=job.model.name,
        model_sha256=job.model.sha256(),
        verdict=tuned.verdict or "same",
        reason=tuned.reason or "No round gave weights to judge.",
        kept_round=number,
        kept_share=share,
        best_round=tuner.best_round,
        rounds=tuple(tuner.rounds),
        base_measures=values_of(tuner.checks.baseline.base),
        comparison=comparison,
        generate_flags=_generate_flags(job, options),
        seconds=budget.now(),
        warnings=tuple(warnings),
        notes=comparison.notes,
    )
    return result, weights


def _generate_flags(job: Job, options: TuneOptions) -> tuple[str, ...]:
    names = _DECODING
    # generate has no corpus to ask, so it must be told of a tokenizer that came with one.
    if job.source.info.meta_path or not (options.tokenizer_path or job.model.tokenizer()):
        named = tokenizer_flags(job.source.info)
        options, names = replace(options, **named), names | named.keys()
    return tuple(f"{w:g}" if isinstance(w, float) else str(w) for w in options.words(names))
