"""What a `tune` run works on. Everything that can be refused is refused here, before the work."""

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rewardcli.errors import ConfigurationError, InputError
from rewardcli.generation.draw import Sampling
from rewardcli.models.language_model import LanguageModel
from rewardcli.options import MachineOptions
from rewardcli.quality.estimates import GROUPS
from rewardcli.quality.passages import (
    LONGEST_PROMPT,
    PassageDrawer,
    Passages,
    spread_pieces,
)
from rewardcli.quality.trial import SWEEP
from rewardcli.services import inputs
from rewardcli.services.arguments import TuneOptions
from rewardcli.services.compare_inputs import (
    Source,
    choose_passages,
    load_source,
    tokenizer_of,
)
from rewardcli.services.discovery import chosen, find_pair
from rewardcli.services.tune.text import MOST_HELD_OUT_SHARE, TrainingText, units_in
from rewardcli.tokenization.base import BaseTokenizer

_CHECKED_RANGE = (2 * GROUPS, 512)
_LONGEST_BLOCK = 256
_STEP_FLOPS, _CPU_TOKENS, _GPU_TOKENS = 1e11, (256, 1024), 4096
_FINGERPRINTED_TOKENS = 1 << 24
# Stored records have these keys even at their defaults.
_ALWAYS_IN_IDENTITY = (
    *("rounds", "minutes", "steps", "reward_weight"),
    *("learning_rate", "batch_tokens", "max_tokens"),
)
_NOT_IN_IDENTITY = {
    *("model", "judge", "data", "train_bin", "val_bin", "output_dir", "overwrite", "tensorboard"),
    *(one.name for one in fields(MachineOptions)),
}


@dataclass(frozen=True, kw_only=True)
class Job:
    options: TuneOptions
    device: torch.device
    model: LanguageModel
    judge: LanguageModel | None
    judge_tokenizer: BaseTokenizer | None
    can_distil: bool
    source: Source
    sampling: Sampling
    text: TrainingText
    checked: Passages
    """From the held-out part of the training split, or else taken out of `validation`."""
    validation: Passages
    leaked: int
    new_tokens: int
    step_tokens: int
    block_size: int

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Two runs with the same identity are one run, so the second goes on with the first."""
        digest = hashlib.sha256()
        for tokens in self.source.splits.values():
            digest.update(str(len(tokens)).encode())
            for piece in spread_pieces(tokens, _FINGERPRINTED_TOKENS):
                digest.update(piece.astype("<u4").data)
        given = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in self.options.changed().items()
            if name not in _NOT_IN_IDENTITY
        }
        return {
            "model": self.model.sha256(),
            "judge": self.judge and self.judge.sha256(),
            "data": digest.hexdigest(),
            **given,
            **{name: getattr(self.options, name) for name in _ALWAYS_IN_IDENTITY},
        }


def open_job(options: TuneOptions, device: torch.device, check_flops: float) -> Job:
    """`check_flops` is about how much work the checks of all the rounds may take."""
    warnings, progress = inputs.check_with_files(options, data=options.data), options.progress
    found = find_pair(options.model, options.data, options, output_dir=options.output_dir)
    model, judge = found.model, inputs.open_model(options.judge) if options.judge else None
    source = load_source(found.corpus, options, [model], options.block_size)
    source.warnings.extend([*warnings, *model.warnings, *(judge.warnings if judge else ())])
    is_named = options.data or options.train_bin
    source.notes[:0] = chosen(not options.model and model.name, not is_named and found.folder)
    tokenizer = source.tokenizer
    sampling = Sampling.of(options, min(tokenizer.vocab_size, model.vocab_size))
    # Each measurement reads and writes with the model, and reads with the judge.
    weights = 2 * model.parameters() + (judge.parameters() if judge else 0)
    sweep = 0 if sampling.is_greedy else len(SWEEP)
    (validation,), leaked = choose_passages(
        source, [model], [tokenizer], (2 + sweep) * weights, options
    )
    new_tokens = int(validation.limits.max())
    each = 2 * weights * np.mean([len(row) for row in validation.rows])
    wanted = int(np.clip(check_flops / each / (1 + sweep + options.rounds), *_CHECKED_RANGE))
    text = _share_out(source, validation, wanted)

    # On a CPU, a large model gains more from further steps than from larger ones.
    affordable = int(np.clip(_STEP_FLOPS / (6 * model.parameters()), *_CPU_TOKENS))
    step_tokens = options.batch_tokens or (affordable if device.type == "cpu" else _GPU_TOKENS)
    # By default, a row has as much of the context as leaves two rows in a step.
    longest = min(model.context or _LONGEST_BLOCK, _LONGEST_BLOCK, step_tokens // 2)
    block_size = options.block_size or max(2, longest)
    if options.block_size and not text.rows and block_size > text.longest_row:
        raise ConfigurationError(
            f"--block-size {block_size} is too long for the training split of {source.corpus}.",
            f"Use --block-size {text.longest_row} or less, or give more data.",
        )
    block_size = text.longest_row if text.rows else min(block_size, text.longest_row)
    judge_tokenizer = tokenizer_of(judge, source, is_judge=True) if judge else None
    can_distil = (
        judge is not None
        and judge_tokenizer is tokenizer
        and judge.vocab_size >= sampling.vocab_size
        and (judge.context or block_size) >= block_size
        and options.reward_weight is None
    )

    drawer = PassageDrawer(text.held_out(), tokenizer, np.random.default_rng(0))
    context = model.context or 1 << 30
    checked, leaks = drawer.held_out(text.trained_text(), wanted, new_tokens, context, progress)
    checked = checked.select(checked.fit(model.context))
    repeats = len(checked) < GROUPS and leaks.count  # as with several answers to each prompt
    if repeats and len(validation) < 2 * GROUPS:
        raise InputError(
            f"The training split of {source.corpus} repeats its prompts or text, so the checks "
            f"and the verdict each need {GROUPS} validation prompts, and there are only "
            f"{len(validation)}.",
            "Give more data" + ("." if source.corpus.val else ", or lower --train-split."),
        )
    if repeats or (can_distil and len(validation) >= 2 * GROUPS):
        is_checked = np.arange(len(validation)) < min(wanted, len(validation) // 2)
        checked, validation = validation.select(is_checked), validation.select(~is_checked)
        why = "What the judge teaches shows only on text that the model was never trained on"
        if repeats:
            why = "The training split repeats its prompts or text"
        source.notes.append(
            f"{why}, so the rounds are checked on {len(checked):,} validation prompts, which the "
            "verdict does not use."
        )
    elif len(checked) < GROUPS:
        raise _too_small(source, f"only {len(checked)} of its held-out rows have two tokens")

    return Job(
        options=options,
        device=device,
        model=model,
        judge=judge,
        judge_tokenizer=judge_tokenizer,
        can_distil=can_distil,
        source=source,
        sampling=sampling,
        text=text,
        checked=checked,
        validation=validation,
        leaked=leaked,
        new_tokens=new_tokens,
        step_tokens=step_tokens,
        block_size=block_size,
    )


def _share_out(source: Source, validation: Passages, wanted: int) -> TrainingText:
    """Hold out up to `wanted` passages, each shaped like those of `validation`."""
    tokens, step = source.splits["train"], source.tokenizer.block_alignment
    rows = source.rows.splits["train"] if source.rows else None
    unit = len(validation.rows[0]) + -len(validation.rows[0]) % step
    if source.rows and rows:
        reach = LONGEST_PROMPT + int(validation.limits.max())
        unit = min(rows.block_size, reach) if source.rows.kind == "documents" else rows.block_size
    total = units_in(tokens, rows, unit)
    if MOST_HELD_OUT_SHARE * total < GROUPS:
        raise _too_small(source, f"it has {total} {'rows' if rows else 'passages'}")
    # A tenth is held out, or more where the checks would otherwise have too few prompts.
    return TrainingText.cut(tokens, rows, unit, step, min(wanted, max(GROUPS, total // 10)))


def _too_small(source: Source, why: str) -> InputError:
    return InputError(
        f"The training split of {source.corpus} is too small to tune on: {why}.",
        f"The checks hold out {GROUPS}, so it needs {round(GROUPS / MOST_HELD_OUT_SHARE)}. Give "
        "more data" + ("." if source.rows else ", or shorten the passages with --max-tokens."),
    )
