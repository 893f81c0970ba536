"""A reward that is ready to score records: for the `score` command, and as `load_reward`."""

import math
import random
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

from rewardcli.corpus.records.record import BadRecord, Record
from rewardcli.errors import ConfigurationError, InputError, TokenizationError
from rewardcli.models.runtime import using_threads
from rewardcli.progress import Progress
from rewardcli.reward.percentile import Calibration, neighbours
from rewardcli.reward.store import Reward, open_reward
from rewardcli.services.api import naming_keywords, public
from rewardcli.services.arguments import Given, LoadOptions, ScoringOptions
from rewardcli.services.inputs import check, choice_of, text_options_of
from rewardcli.services.prompts import as_json
from rewardcli.services.score import encoding
from rewardcli.services.score.inputs import InputFiles
from rewardcli.services.score.labels import label_of

_MOST_CALIBRATION_TEXTS = 20_000


@dataclass(kw_only=True)
class Scored:
    name: str
    score: float | None = None
    """None for a record that could not be scored. `error` then says why."""
    percentile: float | None = None
    """Where it falls among natural texts of like length. None if the reward has none of those."""
    rejected_score: float | None = None
    """In a preference record. `score` is then the chosen answer's."""
    tokens: int = 0
    windows: int = 0
    boundary: int | None = None
    """How many characters are natural before the text turns. None for ids, or if it is unclear."""
    boundary_tokens: int | None = None
    pieces: Sequence[str] | None = None
    """When explaining: the text of each token."""
    chances: Sequence[float] | None = None
    """When explaining: the chance that each token is natural. Their mean is the score."""
    error: str | None = None


class TextScorer:
    def __init__(self, reward: Reward, options: ScoringOptions) -> None:
        self.reward, self._options = reward, options
        self.calibration = reward.calibration
        self.warnings: list[str] = []
        self.reader = cache(self._reader)

    def _reader(self, as_ids: bool) -> encoding.TextReader:
        options = self._options
        return encoding.TextReader(
            self.reward,
            text_options_of(options),
            choice_of(options),
            as_ids=as_ids,
            template_file=Path(options.chat_template) if options.chat_template else None,
        )

    def calibrate_on(
        self, files: InputFiles, label_field: str | None = None, rate: float | None = None
    ) -> None:
        """With `label_field`, records that are labelled as not natural are passed over."""
        reader, rng, seen, bad = self._reader(self._options.ids), random.Random(0), 0, 0
        kept: list[encoding.Text] = []
        first_error = None
        for name, record in (named for _, records in files for named in records):
            self._options.progress(
                "Reading natural text", files.bytes_read, files.total_bytes, "bytes"
            )
            try:
                if isinstance(record, BadRecord):
                    raise record.error
                if label_field and label_of(record, label_field) is False:
                    continue
                # Each record has the same chance of being kept, and memory stays bounded.
                place = seen if seen < _MOST_CALIBRATION_TEXTS else rng.randrange(seen + 1)
                if place < _MOST_CALIBRATION_TEXTS:
                    kept[place : place + 1] = [reader.read(record, name).for_calibration()]
                seen += 1
            except (InputError, TokenizationError) as error:
                bad, first_error = bad + 1, first_error or error
        if not kept:
            raise first_error or InputError("--calibrate names no natural text.")
        if first_error:
            self.warnings.append(
                f"The calibration leaves out {bad:,} of {bad + seen:,} texts, which could not be "
                f"scored. The first: {first_error.message}"
            )
        self.warnings += files.warnings
        check_rate(rate, neighbours(len(kept)))

        texts = [text.parts for text in kept]
        self.calibration = Calibration.of(self.reward.scorer, texts, self._options.progress)

    def fill_in(
        self,
        pairs: Sequence[tuple[Scored, encoding.Text]],
        progress: Progress,
        explain: bool = False,
    ) -> None:
        """Gives each result the figures of its text."""
        scorer, rivals = self.reward.scorer, [(r, t.rejected) for r, t in pairs if t.rejected]
        assessed = scorer.assess_whole([text.parts for _, text in [*pairs, *rivals]], progress)
        for (result, _), rival in zip(rivals, assessed[len(pairs) :], strict=True):
            result.rejected_score = float(rival.chances.mean())
        del assessed[len(pairs) :]
        for (result, text), (chances, boundary, _) in zip(pairs, assessed, strict=True):
            result.score, result.tokens = float(chances.sum()) / len(chances), len(chances)
            result.windows = -(-len(chances) // scorer.block_size)
            tokenizer = self.reader(text.text is None).tokenizer
            if boundary is not None:
                result.boundary_tokens = boundary
                result.boundary = text.characters(boundary, tokenizer)
            if explain:
                result.pieces = encoding.pieces(tokenizer, text.ids)
                result.chances = chances.tolist()
        if self.calibration and pairs:
            places = self.calibration.percentiles(assessed).tolist()
            for (result, _), place in zip(pairs, places, strict=True):
                result.percentile = place

    def need_calibration(self, what: str) -> Calibration:
        if self.calibration is None:
            raise ConfigurationError(
                f"{what} needs natural texts to compare with, and {self.reward.source} holds none.",
                "Give a file of a few hundred with --calibrate FILE.",
            )
        return self.calibration


def check_rate(rate: float | None, texts: int) -> None:
    if rate and rate < (least := 1 / (texts + 1)):
        raise ConfigurationError(
            f"--false-positive-rate {rate:g} is too small: each text is compared with {texts:,} "
            f"natural ones, which support {math.ceil(least * 1e4) / 1e4:g} or more.",
            "Raise the rate, or give more natural texts with --calibrate.",
        )


class LoadedReward:
    """A text or a prompt is a string, a list of chat messages or a list of token ids.

    A text that cannot be scored gets None, with a warning.
    """

    def __init__(self, scorer: TextScorer, options: LoadOptions) -> None:
        self._scorer, self._options, self._lock = scorer, options, Lock()

    def score(
        self, texts: Iterable[Given], prompts: Iterable[Given] | None = None
    ) -> list[float | None]:
        """The share of each text that is expected to be natural. A prompt is context only."""
        return [result.score for result in self._results(texts, prompts)]

    def percentile(
        self, texts: Iterable[Given], prompts: Iterable[Given] | None = None
    ) -> list[float | None]:
        """Keeping the texts above R drops at most that share of natural texts."""
        with naming_keywords(self._options):
            self._scorer.need_calibration("A percentile")
        return [result.percentile for result in self._results(texts, prompts)]

    def _results(self, texts: Iterable[Given], prompts: Iterable[Given] | None) -> list[Scored]:
        if isinstance(texts, str) or isinstance(prompts, str):
            raise ConfigurationError("texts and prompts are lists.", "Put the string in a list.")
        texts = list(map(as_json, texts))
        asked = [None] * len(texts) if prompts is None else list(map(as_json, prompts))
        if len(asked) != len(texts):
            raise ConfigurationError(f"There are {len(asked):,} prompts for {len(texts):,} texts.")
        results, pairs = [Scored(name=f"Text {i + 1}") for i in range(len(texts))], []
        with self._lock, naming_keywords(self._options), using_threads(self._options.threads):
            for number, (result, text, prompt) in enumerate(
                zip(results, texts, asked, strict=True)
            ):
                fields = _fields(text, prompt)
                reader = self._scorer.reader("input_ids" in fields)
                try:
                    pairs.append(
                        (result, reader.read(Record(fields, number + 1, "Text"), result.name))
                    )
                except (InputError, TokenizationError) as error:
                    warnings.warn(error.message, stacklevel=3)
            self._scorer.fill_in(pairs, self._options.progress)
        return results


def _fields(text: Any, prompt: Any) -> dict[str, Any]:
    """The record that the command would read."""
    has_ids = [
        isinstance(x, list) and not any(isinstance(i, dict) for i in x) for x in (text, prompt)
    ]
    if has_ids[0] and (has_ids[1] or prompt is None):
        return {"input_ids": [*(prompt or ()), *text], "prompt_length": len(prompt or ())}
    if any(has_ids):
        raise ConfigurationError("A text and its prompt must both be token ids, or neither.")
    if prompt:
        return {"prompt": prompt, "completion": text}
    return {"messages" if isinstance(text, list) else "text": text}


def _load(options: LoadOptions) -> LoadedReward:
    """Open a folder from `train`, to score texts as `rewardcli score` does."""
    check(options)
    with using_threads(options.threads):
        reward = open_reward(options.reward_dir, options.device, math.inf, options.precision)
        # The flags that name fields are for the calibration file, since texts come as values.
        by_value = replace(options, text_field="text", prompt_field=None, answer_field=None)
        scorer, for_file = TextScorer(reward, by_value), TextScorer(reward, options)
        if options.calibrate:
            for_file.calibrate_on(InputFiles([Path(options.calibrate)], options))
            scorer.calibration = for_file.calibration
    for warning in (*reward.warnings, *for_file.warnings):
        warnings.warn(warning, stacklevel=3)
    return LoadedReward(scorer, options)


load_reward = public("load_reward", LoadOptions, _load)
