"""The options of `prepare`. No other command runs on them."""

import shlex
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from rewardcli.errors import as_argument
from rewardcli.files import StrPath
from rewardcli.flags import MACHINE, POSITIVE, SAMPLES, Check, Problem, flag, switch, whole
from rewardcli.options import CorpusOptions, MachineOptions, SamplingOptions, ServerOptions
from rewardcli.services.arguments import data_flag, model_flag, output_dir_flag, overwrite_flag
from rewardcli.units import parse_size

LONG_JOB = 600  # seconds
LONG_JOB_HINT = "For a smaller dataset in the time that you have, add --minutes N."


@dataclass(frozen=True)
class RewardDataConfig(SamplingOptions, CorpusOptions, MachineOptions, ServerOptions):
    """The flags of `prepare`. `ConfigurationValidator` says what is wrong with them."""

    model_path: StrPath | None = model_flag()
    _: KW_ONLY
    data_path: StrPath | None = data_flag(
        "The corpus. Give text, records, a token file or a folder of them."
    )
    output_dir: StrPath = output_dir_flag("data/reward_dataset")
    overwrite: bool = overwrite_flag()
    dry_run: bool = switch("Show the plan and estimate how long it would take. Write nothing.")
    samples_per_chunk: int = flag(
        10,
        "N",
        "Make this many samples from each block, document or answer.",
        SAMPLES,
        check=whole(1, 100_000),
    )
    block_size: int | None = flag(
        None,
        "N",
        "Make samples this many tokens long. The default is the model's context length or, for "
        "documents and answers, the length that covers 95% of them.",
        SAMPLES,
        check=whole(2),
    )
    max_blocks: int | None = flag(
        None,
        "N",
        "Use at most this many blocks or rows of each split, spread evenly over it.",
        SAMPLES,
        check=whole(),
    )
    minutes: float | None = flag(
        None,
        "N",
        "Shrink the dataset so that it takes about this long. Samples per block are cut first, and "
        "then blocks. A --samples-per-chunk other than its default is kept.",
        SAMPLES,
        check=POSITIVE,
    )
    memory: str | None = flag(
        None,
        "SIZE",
        "Size each batch to fit its KV cache in this much memory. The default is 4GB, or 70% of a "
        "GPU's free memory.",
        MACHINE,
        check=Check(parse_size, "Give a size with its unit, such as 4GB or 512MB."),
    )

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if not nearest_existing(Path(self.output_dir)).is_dir():
            message = f"--output-dir {self.output_dir} is, or is under, a file."
            yield Problem(message, "Give a folder, new or existing.", is_usage=False)


def command_of(config: RewardDataConfig) -> str:
    """The command to record with unfinished work. It has POSIX quoting on every platform."""
    return shlex.join(["rewardcli", "prepare", *map(as_argument, config.words())])


def nearest_existing(path: Path) -> Path:
    return next(one for one in (path, *path.absolute().parents) if one.exists())
