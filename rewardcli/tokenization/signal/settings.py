"""The options of the signal tokenizers: defaults, limits, and agreement with a fitted one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rewardcli.errors import ConfigurationError


class Count(NamedTuple):
    default: int | None
    least: int
    most: int


COUNTS = {
    "patch_size": Count(100, 4, 1 << 16),
    "feature_dim": Count(32, 1, 4096),
    "codebook_size": Count(256, 2, 8192),
    "hidden_dim": Count(256, 1, 2048),
    "conv_out_dim": Count(512, 1, 4096),
    "T_fixed": Count(128, 4, 4096),
    "train_steps": Count(300, 1, 10**6),
    "embedding_dim": Count(3, 2, 32),
    "time_delay": Count(None, 1, 1 << 16),
}


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with defaults for the counts that are None."""
    settings = dict(given)
    for key in COUNTS.keys() & given.keys():
        default, least, most = COUNTS[key]
        if (value := given[key]) is None:
            settings[key] = default
            continue
        by_stream = key == "patch_size" and isinstance(value, dict) and value
        for number in value.values() if by_stream else [value]:
            if type(number) is not int or not least <= number <= most:
                raise ConfigurationError(
                    f"Tokenizer option {key} is {number!r}; it takes a whole number from "
                    f"{least} to {most:,}."
                )
    return settings


def check_agreement(given: Mapping[str, Any], stored: Mapping[str, Any], folder: Path) -> None:
    for key, value in given.items():
        if value is not None and value != stored.get(key):
            raise ConfigurationError(
                f"The tokenizer in {folder} was fitted with {key}={stored.get(key)}, not {value}.",
                "Drop the option, or fit a new tokenizer without --tokenizer-path.",
            )
