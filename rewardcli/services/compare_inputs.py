"""What `compare` works on: the models, the corpus, and the passages in each model's ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rewardcli.corpus.layout import Corpus
from rewardcli.corpus.rows.load import LoadedRows, unleak_hint
from rewardcli.corpus.shard import TokenSequence
from rewardcli.dataset.checks import Check
from rewardcli.errors import ConfigurationError, InputError, ModelError, TokenizationMismatchError
from rewardcli.files import StrPath
from rewardcli.generation.generator import BaseGenerator, Generator
from rewardcli.generation.server.generator import ServerGenerator
from rewardcli.heldout import LEAKED
from rewardcli.models.language_model import LanguageModel
from rewardcli.progress import Progress
from rewardcli.quality.check import Array
from rewardcli.quality.estimates import GROUPS
from rewardcli.quality.passages import PassageDrawer, Passages, Split, passage_size
from rewardcli.quality.texts import Speller
from rewardcli.quality.trial import AnswerKey, JudgeOfIds
from rewardcli.reward.judge import Judge, Translation, judges_tokenizer, other_tokenizer
from rewardcli.reward.statistics import LOG_P
from rewardcli.services.arguments import LEAST_NEW_TOKENS, CompareOptions, TuneOptions
from rewardcli.services.inputs import corpus_warnings, load_for
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.debug import for_display
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.registry import restore

_NEW_TOKENS, _ANSWER_TOKENS, _CHECKED_TOKENS = 64, 128, 512
_FLOPS = 2e12  # the default count of prompts keeps the models' work near this, within these limits:
_FEWEST_PROMPTS, _MOST_PROMPTS = 200, 1500
_FEW_PROMPTS = 150
_ROOM = 1.15  # a margin, since two tokenizers' ratio of lengths varies from passage to passage


@dataclass(frozen=True)
class Source:
    """The corpus in the base model's ids, and the remarks that are gathered along the way."""

    corpus: Corpus
    info: TokenizationInfo
    """What was detected, with the file that named it."""
    tokenizer: BaseTokenizer
    splits: dict[str, TokenSequence]
    rows: LoadedRows | None
    warnings: list[str]
    notes: list[str]

    def split(self, name: str) -> Split:
        return self.rows.splits[name] if self.rows else self.splits[name]


def servers_by_model(servers: Sequence[str], names: Sequence[StrPath]) -> list[list[str]]:
    """The URLs for each of `names`. A bare URL is the first model's, and MODEL=URL that model's."""
    urls: list[list[str]] = [[] for _ in names]
    # Where a name is given twice, a bare URL already reaches the first.
    place = {Path(name): i for i, name in enumerate(names)}
    for server in servers:
        if not (named := re.fullmatch("((?:(?!://).)+)=(https?://.*)", server)):
            urls[0].append(server)
        elif Path(named[1]) in place:
            urls[place[Path(named[1])]].append(named[2])
        else:
            raise ConfigurationError(
                f"--server names {named[1]}, which is neither a compared model nor the judge.",
                "Write MODEL=URL with the model's name exactly as it is given.",
            )
    return urls


def load_source(
    corpus: Corpus,
    options: CompareOptions | TuneOptions,
    models: Sequence[LanguageModel],
    block_size: int | None = None,
) -> Source:
    """Reads the corpus as `prepare` would for the base model."""
    loaded = load_for(
        models, corpus, options, options.progress, block_size=block_size, bos=options.bos
    )
    if isinstance(loaded, LoadedRows):
        rows, splits = loaded, {name: split.tokens for name, split in loaded.splits.items()}
    else:
        rows, splits = None, loaded.splits
    if not len(splits["train"]):
        raise InputError(f"The training split of {corpus} is empty.", "Raise --train-split.")
    if rows and not len(rows.splits["val"].index):
        raise InputError(
            f"Every validation row of {corpus} is {LEAKED}, so there can be no verdict.",
            unleak_hint(corpus),
        )
    tokenizer, note = for_display(loaded.detection.info)
    warnings = [*corpus_warnings(options, corpus), *loaded.warnings]
    warnings += [f"{text}." for text in loaded.detection.contradictions]
    notes = [*loaded.notes, *filter(None, [note])]
    return Source(corpus, loaded.detection.info, tokenizer, splits, rows, warnings, notes)


def tokenizer_of(model: LanguageModel, source: Source, is_judge: bool = False) -> BaseTokenizer:
    """The corpus's tokenizer if the model shares it, or else the model's own."""
    own = other_tokenizer(model, source.tokenizer.info(), Speller(source.tokenizer).is_text)
    if own is None:
        return source.tokenizer
    if source.rows and source.rows.kind == "chat" and not is_judge:
        raise TokenizationMismatchError(
            f"{model.name} does not have the base model's tokenizer, so it cannot read the base "
            "model's chat template.",
            "Compare each model with the corpus by itself.",
        )
    return judges_tokenizer(own) if is_judge else restore(own)


def choose_passages(
    source: Source,
    models: Sequence[LanguageModel],
    tokenizers: Sequence[BaseTokenizer],
    weights: int,
    options: CompareOptions | TuneOptions,
    count: int | None = None,
) -> tuple[list[Passages], int]:
    """The same held-out passages in each model's ids, and how many were left out as leaked.

    Every model can read every one. `weights` is the parameters of all the runs together, which
    set the default count.
    """
    ours, val = source.tokenizer, source.splits["val"]
    max_tokens, seed, progress = options.max_tokens, options.seed, options.progress
    drawer = PassageDrawer(source.split("val"), ours, np.random.default_rng(seed % 2**64))

    def in_each(passages: Passages) -> list[Passages]:
        if all(theirs is ours for theirs in tokenizers):
            return [passages] * len(tokenizers)
        passages = passages.at_word_ends()
        return [
            passages if theirs is ours else passages.translated(theirs, Translation(ours, theirs))
            for theirs in tokenizers
        ]

    # A first few passages show how many of the corpus's ids fit into each model's context.
    contexts, few = [], in_each(drawer.draw(GROUPS, 16, 32)[0])
    for model, theirs in zip(models, few, strict=True):
        pairs = [(len(a), len(b)) for a, b in zip(few[0].rows, theirs.rows, strict=True) if len(b)]
        stretch = 1.0
        if theirs.tokenizer is not ours and pairs:
            stretch = _ROOM * sum(b for _, b in pairs) / sum(a for a, _ in pairs)
        contexts.append(int((model.context or 1 << 30) / stretch))
    context = max(2, min(contexts))
    if max_tokens and max_tokens >= context:
        raise ConfigurationError(
            f"--max-tokens {max_tokens} leaves no room for a prompt in the context of "
            f"{models[int(np.argmin(contexts))].name}.",
            f"Use --max-tokens {context - 1} or less.",
        )
    has_answers = source.rows and source.rows.kind != "documents"
    usual = _ANSWER_TOKENS if has_answers else _NEW_TOKENS
    is_checked = isinstance(options, CompareOptions) and options.check
    if is_checked and source.rows:  # an answer must end to be right
        usual = max(_CHECKED_TOKENS, source.rows.splits["val"].block_size)
    new_tokens = max_tokens or min(usual, context * 3 // 4)
    if not (max_tokens or source.rows) and len(val) < GROUPS * passage_size(new_tokens, context):
        new_tokens = min(new_tokens, max(LEAST_NEW_TOKENS, len(val) // (2 * GROUPS)))
    affordable = _FLOPS / (2 * weights * new_tokens * 4 / 3)
    wanted = count or int(np.clip(affordable, _FEWEST_PROMPTS, _MOST_PROMPTS))

    held_out, leaks = drawer.held_out(source.split("train"), wanted, new_tokens, context, progress)
    if leaks.count and len(held_out) < GROUPS <= len(leaks.is_leaked):
        raise InputError(
            f"In {source.corpus}, {leaks.sentence('passages')}. A verdict needs {GROUPS} that are "
            "held out.",
            unleak_hint(source.corpus),
        )
    if leaks.count:
        source.notes.append(f"{leaks.sentence('passages')}. No figure counts them.")
    if is_checked:  # a model may take longer to answer than any row of the corpus does
        held_out = replace(held_out, limits=np.minimum(new_tokens, context - held_out.cuts))
    drawn = in_each(held_out)
    fits = [p.fit(model.context) for p, model in zip(drawn, models, strict=True)]
    is_kept = np.logical_and.reduce(fits)
    left_out = [
        f"{np.count_nonzero(~fit):,} of {len(fit):,} passages are left out, since {model.name} "
        "cannot encode them or fit them into its context."
        for model, fit in zip(models, fits, strict=True)
        if not fit.all()
    ]
    source.warnings.extend(left_out)
    kept = int(is_kept.sum())
    more = "Give more data" + ("." if source.corpus.val else ", or lower --train-split.")
    found = f"The validation split of {source.corpus} gives {kept} prompts"
    if kept < GROUPS:
        shorter = [] if source.rows else ["A lower --max-tokens makes the passages shorter."]
        raise InputError(f"{found}, and a comparison needs {GROUPS}.", *left_out, more, *shorter)
    if len(leaks.is_leaked) < wanted and (count or kept < _FEW_PROMPTS):
        source.notes.append(f"{found} only. More data would narrow the intervals.")
    leaked = leaks.count + (source.rows.leaked if source.rows else 0)
    return [passages.select(is_kept) for passages in drawn], leaked


def answer_key(check: Check, source: Source, passages: Passages) -> AnswerKey:
    if not source.rows or source.rows.kind == "documents":
        raise InputError(
            f"--check needs prompts with answers, and {source.corpus} is read as plain text.",
            "Give chat records, or name the fields with --prompt-field and --answer-field.",
        )
    key = AnswerKey(check, passages)
    known, why = int(key.is_known.sum()), "has no final answer, or does not end within the limit"
    if known < GROUPS:
        raise InputError(
            f"Only {known} of {len(passages):,} prompts can be checked, and accuracy needs "
            f"{GROUPS}. In the others, the corpus's answer {why}.",
            "Try a larger --max-tokens or --count, or --check exact for answers that are words.",
        )
    if unknown := len(passages) - known:
        source.notes.append(
            f"Accuracy leaves out {unknown:,} of {len(passages):,} prompts, where the corpus's "
            f"answer {why}."
        )
    return key


def judge_of(generator: BaseGenerator, theirs: BaseTokenizer, progress: Progress) -> JudgeOfIds:
    """A judge for a `Trial`, from its generator and its tokenizer."""
    if isinstance(generator, ServerGenerator):
        return _served_judge(generator, theirs, progress)
    assert isinstance(generator, Generator)

    def log_p(rows: Sequence[Array], ours: BaseTokenizer) -> list[Array]:
        judge = Judge.of(generator, ours, theirs)
        return [values[:, LOG_P] for values in judge(rows, progress)]

    return log_p


def _served_judge(server: ServerGenerator, theirs: BaseTokenizer, progress: Progress) -> JudgeOfIds:
    def log_p(rows: Sequence[Array], ours: BaseTokenizer) -> list[Array]:
        translate = Translation(ours, theirs)
        pairs = [(row, np.arange(len(row))) if ours is theirs else translate(row) for row in rows]
        read = server.log_probabilities([ids for ids, _ in pairs], "Running the judge", progress)
        if read is None:
            raise ModelError(
                f"The judge's server ({server.kernel}) gives no log-probabilities for a prompt.",
                "Serve the judge with vLLM or SGLang, or let it run here.",
            )
        return [
            np.bincount(place, values, len(row))
            for row, (_, place), values in zip(rows, pairs, read, strict=True)
        ]

    return log_p
