"""The service behind `compare`: is this model better than that one?"""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, Protocol, cast, overload

from rewardcli.dataset.checks import check_of
from rewardcli.errors import TokenizationMismatchError
from rewardcli.files import StrPath
from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import BaseGenerator
from rewardcli.generation.request import TokenIds
from rewardcli.generation.server.model import ServedModel, generator_for
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.runtime import using_threads
from rewardcli.quality.check import percent
from rewardcli.quality.estimates import Figure
from rewardcli.quality.passages import Passages
from rewardcli.quality.texts import Speller
from rewardcli.quality.trial import SWEEP, Entrant, Trial
from rewardcli.quality.variety import Overuse
from rewardcli.quality.verdict import (
    Baseline,
    Change,
    Estimates,
    Measured,
    Outcome,
    decide,
    is_share,
)
from rewardcli.reward.judge import Translation
from rewardcli.reward.steering import CANDIDATES, Steering
from rewardcli.reward.store import open_reward
from rewardcli.services import inputs
from rewardcli.services.api import public
from rewardcli.services.arguments import CompareKeywords, CompareOptions
from rewardcli.services.compare_inputs import (
    Source,
    answer_key,
    choose_passages,
    judge_of,
    load_source,
    servers_by_model,
    tokenizer_of,
)
from rewardcli.services.discovery import chosen, find_pair
from rewardcli.tokenization.base import BaseTokenizer


@dataclass(frozen=True)
class Matched:
    """The samples of one of two models, at the temperature that gives it the other's diversity."""

    is_base: bool
    temperature: float
    measures: dict[str, Figure]


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    name: str
    val_loss: float | None
    """In nats for each of the model's own tokens. None if its server cannot give it."""
    measures: dict[str, Figure]
    overused: tuple[Overuse, ...]
    copies: tuple[str, ...]
    verdict: Outcome | None = None
    """None for the base model."""
    reason: str | None = None
    changes: dict[str, Change] | None = None
    temperature: float | None = None
    """The one at which to use it, for the verdict to hold."""
    matched: Matched | None = None


@dataclass(frozen=True)
class CurvePoint:
    temperature: float
    measures: dict[str, Figure]


@dataclass(frozen=True)
class SideBySide:
    prompt: str
    natural: str
    continuations: tuple[str, ...]
    """One for each model."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    models: tuple[ModelReport, ...]
    corpus: dict[str, Figure]
    curve: tuple[CurvePoint, ...]
    samples: tuple[SideBySide, ...]
    data: str
    judge: str | None
    prompts: int
    leaked: int = 0
    """How many validation passages or rows are left out, because train also has them."""
    checked: int | None = None
    """With a check, how many of the prompts the accuracy is taken on."""
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    greedy: bool
    unit: str
    """What bits are counted for: "byte" or, where the ids do not stand for text, "token"."""
    widths: dict[str, int]
    """The length of the n-grams behind some of the measures, in that unit."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def run(options: CompareOptions) -> Comparison:
    """Sets each model beside the corpus, and gives each but the first a verdict against that one.

    In `server`, a URL serves the base model, and "MODEL=URL" the model or judge of that name.
    """
    names, judge, progress = options.models, options.judge, options.progress
    urls = servers_by_model(options.server, [*names, *([judge] if judge else [])])
    served = [replace(options, server=some) for some in urls]
    every_url = [url for some in urls for url in some]
    warnings = inputs.check_with_files(replace(options, server=every_url), data=options.data)
    check = check_of(options.check) if options.check else None
    models = [
        inputs.open_model(name, bos=options.bos, served=served[i], progress=progress)
        for i, name in enumerate(names)
    ]
    judge_model = inputs.open_model(judge, served=served[-1], progress=progress) if judge else None
    found = find_pair(models[0], options.data, options)
    source = load_source(found.corpus, options, models)
    source.warnings.extend(warnings)
    source.notes[:0] = chosen(not (options.data or options.train_bin) and found.folder)
    for model in filter(None, [*models, judge_model]):
        source.warnings.extend(model.warnings)

    tokenizers = [source.tokenizer, *(tokenizer_of(model, source) for model in models[1:])]
    steering = _steering(options.reward, options.device, source) if options.reward else None
    runs = len(SWEEP) + len(models) + CANDIDATES * bool(steering)
    # Each model reads once and writes once, the base model sweeps, and the judge reads it all.
    weights = runs * models[0].parameters() + 2 * sum(model.parameters() for model in models[1:])
    weights += runs * judge_model.parameters() if judge_model else 0
    passages, leaked = choose_passages(source, models, tokenizers, weights, options, options.count)
    key = answer_key(check, source, passages[0]) if check else None
    tokens = runs * int((passages[0].cuts + passages[0].limits).sum())

    def generator_of(
        model: LanguageModel, rows: Iterable[TokenIds], temperature: float
    ) -> BaseGenerator:
        progress(f"Loading {model.name}", 0, 0)
        generator = generator_for(model, tokens, options, rows, temperature)
        source.notes.extend(generator.notes)
        return generator

    sampling = Sampling.of(options, source.tokenizer.vocab_size)
    for model, tokenizer in zip(models, tokenizers, strict=True):
        source.warnings.extend(_check_server(model, tokenizer, sampling))
    with using_threads(options.threads):
        by_judge = None
        if judge_model:
            theirs = tokenizer_of(judge_model, source, is_judge=True)
            plain = Sampling(vocab_size=theirs.vocab_size)
            source.warnings.extend(_check_server(judge_model, theirs, plain))
            ours, rows = source.tokenizer, passages[0].rows
            texts = rows if theirs is ours else (Translation(ours, theirs)(row)[0] for row in rows)
            by_judge = judge_of(generator_of(judge_model, texts, 1.0), theirs, progress)
        trial = Trial(
            passages[0],
            source.splits["train"],
            sampling,
            judge=by_judge,
            key=key,
            seed=options.seed,
            progress=progress,
        )

        def entrant(i: int) -> Entrant:
            generator = generator_of(models[i], passages[i].rows, sampling.effective_temperature)
            return Entrant(models[i].name, generator, passages[i], i)

        def matched(other: Entrant) -> Measured:
            found = trial.measure(other)
            trial.match(other, found, base)
            return found

        # One model is loaded at a time, so the base model is loaded again for its sweep.
        base = trial.measure(entrant(0))
        measured = [matched(entrant(i)) for i in range(1, len(models))]
        first, labels = entrant(0), [model.name for model in models]
        if steering:
            labels.append(f"{first.name} steered by {options.reward}")
            passages.append(passages[0])
            steered = replace(first, name=labels[-1], stream=len(models), steer=steering.generate)
            measured.append(matched(steered))
        trial.sweep(first, base, measured)
        baseline = trial.baseline(base)

    named = zip(labels, [baseline.base, *measured], strict=True)
    return comparison_of(
        trial, baseline, list(named), passages, leaked, source, judge_model, options.show
    )


def _steering(reward_dir: StrPath, device: str, source: Source) -> Steering:
    reward = open_reward(reward_dir, device, math.inf, to="steer")
    if difference := reward.tokenization and reward.tokenization.difference(source.info):
        raise TokenizationMismatchError(
            f"{reward.source} and the base model use different tokenizers: {difference}.",
            "Train the reward on a dataset that this model wrote.",
        )
    source.notes.append("Steering changes only the samples, so the loss is the base model's.")
    return Steering.of(reward)


P = ParamSpec("P")


class _Compare(Protocol[P]):
    """A type checker cannot put `*others` before the keywords of a class, hence overloads."""

    @overload
    def __call__(self, base: StrPath, /, *_: P.args, **keywords: P.kwargs) -> Comparison: ...
    @overload
    def __call__(
        self, base: StrPath, b: StrPath, /, *_: P.args, **keywords: P.kwargs
    ) -> Comparison: ...
    @overload
    def __call__(
        self, base: StrPath, b: StrPath, c: StrPath, /, *others: StrPath, **keywords: Any
    ) -> Comparison: ...


def _with_models(kind: Callable[P, CompareKeywords]) -> _Compare[P]:
    by_keyword: Callable[..., Comparison] = public("compare", CompareOptions, run)

    def compare(base: StrPath, *others: StrPath, **keywords: Any) -> Comparison:
        return by_keyword(models=[base, *others], **keywords)

    first = list(inspect.signature(compare).parameters.values())[:2]
    rest = list(inspect.signature(kind).parameters.values())
    compare.__doc__ = run.__doc__
    cast(Any, compare).__signature__ = inspect.signature(by_keyword).replace(
        parameters=first + rest
    )
    return cast(_Compare[P], compare)


compare = _with_models(CompareKeywords)


def comparison_of(
    trial: Trial,
    baseline: Baseline,
    named: Sequence[tuple[str, Measured]],
    passages: Sequence[Passages],
    leaked: int,
    source: Source,
    judge: LanguageModel | None,
    show: int,
) -> Comparison:
    """`named` and `passages` have an entry for each model, and the base model's comes first."""
    if trial.train_share < 1:
        source.notes.append(
            f"Copied passages were looked for in {percent(trial.train_share)} of the training "
            "split, spread evenly over it, so there may be more."
        )
    source.warnings.extend(
        f"The validation loss of {name} is not known, because its server gives no "
        "log-probabilities for a prompt. vLLM and SGLang give them."
        for name, x in named
        if not x.loss.bits
    )
    for (name, x), theirs in zip(named, passages, strict=True) if trial.key else ():
        if cut := theirs.answers(x.rows).count(None):
            source.notes.append(
                f"{cut:,} of {len(theirs):,} answers of {name} were cut off at --max-tokens or at "
                "the end of its context, and do not count as right."
            )
    reports = (_report(name, x, baseline, len(named) - 1) for name, x in named)
    stick, curve = trial.yardstick, baseline.base.curve
    return Comparison(
        models=tuple(reports),
        corpus=_figures(trial.corpus.estimates),
        curve=tuple(CurvePoint(t, _figures(curve[t].estimates)) for t in sorted(curve)),
        samples=_side_by_side(passages, [x for _, x in named], show),
        data=str(source.corpus),
        judge=judge.name if judge else None,
        prompts=len(passages[0]),
        leaked=leaked,
        checked=int(trial.key.is_known.sum()) if trial.key else None,
        max_tokens=int(passages[0].limits.max()),
        temperature=trial.sampling.temperature,
        top_k=trial.sampling.top_k,
        top_p=trial.sampling.top_p,
        greedy=trial.is_greedy,
        unit="byte" if trial.speller.is_text else "token",
        widths={
            "distinct_ngrams": stick.distinct_width,
            "repetition": stick.phrase_width,
            "copied": stick.copy_width,
        },
        warnings=tuple(dict.fromkeys(source.warnings)),
        notes=tuple(dict.fromkeys(source.notes)),
    )


def _check_server(model: LanguageModel, tokenizer: BaseTokenizer, sampling: Sampling) -> list[str]:
    if not isinstance(model, ServedModel):
        return []
    return model.check(tokenizer, replace(sampling, vocab_size=tokenizer.vocab_size))


def _figures(estimates: Estimates) -> dict[str, Figure]:
    return {name: estimate.figure(is_share=is_share(name)) for name, estimate in estimates.items()}


def _report(name: str, measured: Measured, baseline: Baseline, comparisons: int) -> ModelReport:
    loss = {"val_loss": measured.loss.per_token} if measured.loss.bits else {}
    report = ModelReport(
        name=name,
        val_loss=measured.loss.per_token.value if loss else None,
        measures=_figures(loss | measured.estimates),
        overused=measured.samples.overused,
        copies=measured.samples.copies,
    )
    if measured is baseline.base:
        return report
    verdict = decide(measured, baseline, comparisons)
    match = verdict.match
    return replace(
        report,
        verdict=verdict.outcome,
        reason=verdict.reason,
        changes=verdict.changes,
        temperature=round(match.temperature, 2)
        if match and not match.is_base
        else baseline.temperature,
        matched=Matched(match.is_base, match.temperature, _figures(match.estimates))
        if match
        else None,
    )


def _side_by_side(
    passages: Sequence[Passages], measured: Sequence[Measured], count: int
) -> tuple[SideBySide, ...]:
    """The prompts are spread evenly, and never chosen by how the samples look."""
    first, count = passages[0], min(count, len(passages[0]))
    return tuple(
        SideBySide(
            *Speller(first.tokenizer).shown(first.rows[i], first.cuts[i]),
            tuple(
                Speller(p.tokenizer).shown(x.rows[i], p.cuts[i])[1]
                for p, x in zip(passages, measured, strict=True)
            ),
        )
        for i in ((2 * n + 1) * len(first) // (2 * count) for n in range(count))
    )
