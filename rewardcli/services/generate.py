"""`generate`: continue prompts with a model, and steer it with a reward if one is given."""

import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from time import monotonic

import numpy as np

from rewardcli.corpus.load import claims_beside
from rewardcli.corpus.records.messages import Message
from rewardcli.corpus.records.record import Record, check_prompt_length, folded
from rewardcli.corpus.records.writer import Extended, Fields, writing_records
from rewardcli.errors import TokenizationError
from rewardcli.files import StrPath
from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import BaseGenerator
from rewardcli.generation.request import Integers, Request, keys_of
from rewardcli.generation.server.model import ServedModel, generator_for
from rewardcli.generation.sliding import generate_any_length, tokens_run
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import check_tokenizer, evidence_of
from rewardcli.models.runtime import using_threads
from rewardcli.progress import counting
from rewardcli.publish.one_file import Read
from rewardcli.reward.scorer import Scorer
from rewardcli.reward.steering import CANDIDATES, Steering
from rewardcli.reward.store import Reward, open_reward
from rewardcli.services import inputs
from rewardcli.services.api import public
from rewardcli.services.arguments import GenerateOptions, Given
from rewardcli.services.discovery import chosen, find_model
from rewardcli.services.prompts import (
    Prompt,
    PromptEncoder,
    chat_for,
    chat_notes,
    encode_all,
    read_prompts,
)
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.chat import losses_sentence
from rewardcli.tokenization.detection import NO_CHOICE, TokenizerChoice, weigh
from rewardcli.tokenization.fit import check_fit
from rewardcli.tokenization.registry import restore

_ROWS_AT_ONCE = 4096

Prompts = StrPath | Iterable[Given]


@dataclass(frozen=True, kw_only=True)
class Sample:
    prompt: str | None
    text: str | None
    """What the model wrote, without the prompt or an end token. None if it cannot be decoded."""
    ids: list[int]
    """What the model wrote, with the end token if there is one."""
    prompt_ids: list[int]
    prompt_index: int
    ended: bool
    """Whether the model ended it, before the limit on new tokens did."""
    messages: list[Message] | None
    """What the chat template was given, if one was used."""
    score: float | None = None
    """With a reward, the share of what the model wrote that it expects to be natural."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    model: str
    reward: Path | None
    output: Path | None
    samples: list[Sample]
    generated_tokens: int
    seconds: float
    """Spent sampling, without loading."""
    warnings: list[str]
    notes: list[str]


def run(options: GenerateOptions) -> Generation:
    """Write `count` samples for each prompt. The keywords are the flags of `rewardcli generate`.

    A prompt is text, token ids or chat messages. `prompts` is a list of them, or a file.
    """
    warnings = inputs.check_with_files(options, options.model)
    prompt, reward, progress = options.prompt, options.reward, options.progress
    prompts = [prompt] if prompt is not None and len(prompt) else options.prompts
    check_prompt_length(len(options.system or ""), "--system")

    with ExitStack() as stack:
        stack.enter_context(using_threads(options.threads))
        progress("Loading", 0, 0)
        writer = None
        if options.output:
            reads = [_file_of(prompts), options.model, reward, options.chat_template]
            reads += [options.meta_path, options.tokenizer_path]
            writer = stack.enter_context(
                writing_records(Path(options.output), reads=reads, overwrite=options.overwrite)
            )
        base = find_model(options.model, options, progress)
        records, unread = read_prompts(prompts, options.encoding, options.prompt_field)

        guide = steering = None
        if reward:
            sizes = options.candidates, options.candidate_tokens
            tokens = max(1, len(records)) * options.count * options.max_tokens
            if steers := any(sizes) or not options.best_of:
                tokens *= 8 * (options.candidates or CANDIDATES)
            use = "steer" if steers else "choose samples"
            guide = open_reward(reward, options.device, tokens * (options.best_of or 1), to=use)
            steering = Steering.of(guide, *sizes) if steers else None
        tokenizer, doubts = _tokenizer(base, inputs.choice_of(options), guide)
        encoder = PromptEncoder(
            model=base,
            tokenizer=tokenizer,
            chat=chat_for(base, tokenizer, options.chat_template, options.allow_special),
            system=options.system,
            field=options.prompt_field,
            as_ids=options.ids,
            allow_special=options.allow_special,
        )
        job = _Job(
            options,
            encoder,
            encode_all(encoder, records),
            guide.scorer if guide else None,
            steering,
        )
        if isinstance(base, ServedModel):
            doubts += base.check(tokenizer, job.sampling)
        generator = generator_for(base, job.work, options)

        names = _kept_names(records, job.prompts) if writer else {}
        samples, started = [], monotonic()
        for lot in job.run(generator):
            samples += lot
            if writer:
                writer.write([_record_of(sample, records, names) for sample in lot])
        seconds = monotonic() - started

    cut, slowed = _past_the_context(generator.context, job.prompts, samples)
    warnings += [*unread, *base.warnings, *(guide.warnings if guide else ()), *doubts, *cut]
    if losses := Counter(loss for prompt in job.prompts for loss in prompt.losses):
        warnings.append(losses_sentence(losses, "prompt"))
    notes = [
        *chosen(not options.model and base.name),
        *generator.notes,
        *(guide.models.notes if guide else ()),
    ]
    notes += [*chat_notes(encoder, job.prompts), *slowed, *(writer.notes if writer else ())]
    if moved := [f"{old} as {new}" for old, new in names.items() if old != new]:
        notes.append(
            f"Some input fields clash with a sample's own, and are kept: {', '.join(moved)}."
        )
    return Generation(
        model=base.name,
        reward=guide.source if guide else None,
        output=Path(options.output) if options.output else None,
        samples=samples,
        generated_tokens=sum(len(sample.ids) for sample in samples),
        seconds=seconds,
        warnings=warnings,
        notes=list(dict.fromkeys(notes)),
    )


generate = public("generate", GenerateOptions, run)


@dataclass(frozen=True)
class _Job:
    """The samples to write: `count` for each prompt."""

    options: GenerateOptions
    encoder: PromptEncoder
    prompts: list[Prompt]
    scorer: Scorer | None
    steering: Steering | None

    @property
    def drafts(self) -> int:
        """How many whole samples are written for each that is kept."""
        return self.options.best_of or 1

    @property
    def work(self) -> int:
        """The most tokens that the model will have to read."""
        cost = self.steering.tokens_run if self.steering else tokens_run
        limit, context = self.options.max_tokens, self.encoder.model.context
        each = sum(cost(len(prompt.ids), limit, context) for prompt in self.prompts)
        return self.options.count * self.drafts * each

    @property
    def sampling(self) -> Sampling:
        size = min(self.encoder.tokenizer.vocab_size, self.encoder.model.vocab_size)
        return Sampling.of(self.options, size)

    def run(self, generator: BaseGenerator) -> Iterator[list[Sample]]:
        """Write the samples in order, a bounded number at a time."""
        options, prompts, tokenizer = self.options, self.prompts, self.encoder.tokenizer
        limit, stops = options.max_tokens, () if options.ignore_eos else self.encoder.stops
        write = self.steering.generate if self.steering else generate_any_length
        drafts, count = self.drafts, options.count * self.drafts
        size = max(1, _ROWS_AT_ONCE // drafts // (self.steering.candidates if self.steering else 1))
        total = len(prompts) * count * limit
        advance = counting(options.progress, "Generating", total, "tokens")
        for which, number in _lots(len(prompts), count, size * drafts):
            indices, keys = which.tolist(), keys_of(options.seed, which, number).tolist()
            requests = [
                Request(prompts[i].ids, limit, key, stops)
                for i, key in zip(indices, keys, strict=True)
            ]
            written = zip(indices, write(generator, requests, self.sampling, advance), strict=True)
            lot = [_sample(prompts[i], i, new, stops, tokenizer) for i, new in written]
            advance(sum(limit - len(sample.ids) for sample in lot))  # the unused tokens
            yield self._best(lot, self.scorer) if self.scorer else lot

    def _best(self, lot: list[Sample], scorer: Scorer) -> list[Sample]:
        """Ranks by the reward that a policy earns, as the score favours a draft that ends early."""
        texts = [np.array(sample.prompt_ids + sample.ids) for sample in lot]
        starts = [len(sample.prompt_ids) for sample in lot]
        chances = [one.chances for one in scorer.assess(texts, starts, self.options.progress)]
        earned = np.reshape(list(map(scorer.earned, texts, starts, chances)), (-1, self.drafts))
        kept = earned.argmax(axis=1) + np.arange(0, len(lot), self.drafts)
        return [replace(lot[i], score=float(chances[i].mean())) for i in kept.tolist()]


def _kept_names(records: list[Record], prompts: list[Prompt]) -> dict[str, str]:
    """The fields of the prompts' records that the output keeps, each with its name there."""
    names = list(dict.fromkeys(name for record in records for name in record.fields))
    pairs = zip(records, prompts, strict=False)
    if names == ["prompt"] or all(r.fields.get("prompt") == prompt.text for r, prompt in pairs):
        names = [name for name in names if name != "prompt"]
    own = {folded(one.name) for one in fields(Sample)}
    kept, taken = {}, own | set(map(folded, names))
    for name in names:
        free = (new for n in itertools.count(1) if folded(new := "source_" * n + name) not in taken)
        kept[name] = next(free) if folded(name) in own else name
    return kept


def _record_of(sample: Sample, records: list[Record], names: dict[str, str]) -> Fields:
    own = vars(sample)
    return Extended(records[sample.prompt_index].fields, names, own) if names else own


def _file_of(prompts: Prompts | None) -> Read:
    if not isinstance(prompts, str | os.PathLike):
        return None
    return sys.stdin.buffer if str(prompts) == "-" else prompts


def _past_the_context(
    context: int | None, prompts: list[Prompt], samples: list[Sample]
) -> tuple[list[str], list[str]]:
    """The warnings and the notes about samples that are longer than the model can read."""
    if not context or all(len(s.prompt_ids) + len(s.ids) <= context + 1 for s in samples):
        return [], []
    cut = sum(len(prompt.ids) > context for prompt in prompts)
    warning = (
        f"The model reads at most {context:,} tokens, so it did not see the start of "
        f"{cut:,} of {len(prompts):,} prompts."
    )
    note = (
        f"Past its context of {context:,} tokens, the model sees only the latest ones, and "
        "writes more slowly."
    )
    return [warning] if cut else [], [note]


def _tokenizer(
    model: LanguageModel, choice: TokenizerChoice, reward: Reward | None
) -> tuple[BaseTokenizer, list[str]]:
    """From the flags, the model, a meta file beside it, or the reward. Also returns warnings."""
    evidence, path = evidence_of(model), Path(model.name)
    beside = path if evidence.model is None and path.is_file() else None
    evidence = replace(evidence, claims=claims_beside(beside, choice))
    detection, recorded = weigh(choice, evidence), reward.tokenization if reward else None
    is_known = detection.confidence != "assumed"
    if reward and recorded and (not is_known or detection.info.difference(recorded)):
        # This also covers a model that only adds tokens to the reward's. Those are not sampled.
        check_tokenizer(model, recorded, f"{reward.source} was trained with it")
        tokenizer, warnings = reward.tokenizer(choice), []
    elif not is_known and choice == NO_CHOICE:
        raise TokenizationError(
            f"Nothing names the tokenizer of {model.name}, which has a vocabulary of "
            f"{model.vocab_size:,}.",
            "Give it with --meta-path or --tokenizer-path, or add --tokenization ids to see ids.",
        )
    else:
        assumed = check_fit(detection, evidence, model.name)
        tokenizer, warnings = restore(detection.info), [*detection.contradictions, assumed]
    return tokenizer, list(filter(None, [*warnings, tokenizer.decoding_doubt]))


def _lots(prompts: int, count: int, size: int) -> Iterator[tuple[Integers, Integers]]:
    """For a bounded number of samples at a time: each one's prompt, and its number for that."""
    for first in range(0, prompts * count, size):
        yield np.divmod(np.arange(first, min(first + size, prompts * count)), count)


def _sample(
    prompt: Prompt, index: int, new: Integers, stops: Sequence[int], tokenizer: BaseTokenizer
) -> Sample:
    ids, prompt_ids = new.tolist(), prompt.ids.tolist()
    ended, text = ids[-1] in stops, None
    if not tokenizer.decoding_doubt:
        shown = ids[:-1] if ended else ids
        # Some tokenizers drop a space at the start of a text, so decode it after the prompt.
        before = [] if prompt.messages or not prompt.text else prompt_ids[-8:]
        whole, start = tokenizer.decode(before + shown), tokenizer.decode(before)
        text = whole[len(start) :] if whole.startswith(start) else tokenizer.decode(shown)
    return Sample(
        prompt=prompt.text,
        text=text,
        ids=ids,
        prompt_ids=prompt_ids,
        prompt_index=index,
        ended=ended,
        messages=prompt.messages,
    )
