"""Writing past the model's context, as nanoGPT's sample.py does: it sees only the last tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import BaseGenerator
from rewardcli.generation.request import Integers, Request


def generate_any_length(
    generator: BaseGenerator,
    requests: Sequence[Request],
    sampling: Sampling,
    on_tokens: Callable[[int], None] = lambda count: None,
) -> list[Integers]:
    """As `Generator.generate`, but a prompt and its new tokens may be longer than the context.

    Once the window slides, every position changes and no cached key can be used again. So each
    token from there on costs a pass over a whole context.
    """
    if (context := generator.context) is None:
        return generator.generate(requests, sampling, on_tokens)
    parts = [[np.zeros(0, np.int64)] for _ in requests]
    waiting = dict(enumerate(requests))
    while waiting := {i: r.last(context) for i, r in waiting.items() if r.limit}:
        fitting = [
            replace(r, limit=min(r.limit, context + 1 - len(r.prompt))) for r in waiting.values()
        ]
        for i, new in zip(waiting, generator.generate(fitting, sampling, on_tokens), strict=True):
            parts[i].append(new.copy())  # a view would keep its whole batch in memory
            waiting[i] = waiting[i].after(new)
    return [np.concatenate(written) for written in parts]


def tokens_run(prompt: int, limit: int, context: int | None) -> int:
    """How many tokens the model runs for a prompt of that length, if nothing stops it early."""
    total = prompt + limit - 1
    if context is None or total <= context:
        return total
    return context * (1 + min(limit - 1, total - context))
