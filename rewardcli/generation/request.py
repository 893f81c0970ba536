"""What a generator is asked to continue, and the random numbers that a request's key decides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Keys = NDArray[np.uint64]
TokenIds = NDArray[np.integer] | Sequence[int]

_STRIDE = 0x9E3779B97F4A7C15  # between the states of a SplitMix64 stream


@dataclass(slots=True)
class Request:
    prompt: TokenIds
    limit: int
    """The most new tokens to write."""
    key: int = 0
    """Decides every draw, so requests that should differ need different keys. See `keys_of`."""
    stops: Sequence[int] = ()
    """Writing ends after any of these ids."""

    def last(self, count: int) -> "Request":
        """With only the last `count` ids of the prompt. Each new token keeps its random number."""
        dropped = max(0, len(self.prompt) - count)
        key = (self.key + dropped * _STRIDE) % 2**64
        return Request(self.prompt[dropped:], self.limit, key, self.stops)

    def after(self, new: Integers) -> "Request":
        """What is left to do once `new` is written. Its limit is 0 if that is nothing."""
        left = 0 if len(new) and int(new[-1]) in self.stops else self.limit - len(new)
        return Request(np.concatenate([self.prompt, new]), left, self.key, self.stops)


def derive(keys: Keys, counters: NDArray[np.integer] | int) -> Keys:
    """Output number `counters` of the SplitMix64 streams that start at `keys`."""
    steps = np.atleast_1d(np.asarray(counters, np.uint64)) + np.uint64(1)
    z = keys + steps * np.uint64(_STRIDE)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def keys_of(seed: int, *path: NDArray[np.integer] | int) -> Keys:
    """A key for each identity under a seed, such as `keys_of(seed, round, np.arange(count))`."""
    keys = derive(np.zeros(1, np.uint64), int(seed) % 2**64)
    for counters in path:
        keys = derive(keys, counters)
    return keys


def uniforms(keys: Keys, positions: Integers) -> NDArray[np.float64]:
    """[positions, rows] in [0, 1): the number that draws each row's token at each position.

    `positions` is one list for all rows, or is itself [positions, rows].
    """
    return (derive(keys[None], positions.reshape(len(positions), -1)) >> np.uint64(11)) * 2.0**-53
