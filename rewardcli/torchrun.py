"""What torchrun's environment says about this process. Needs no torch."""

import os

from rewardcli.errors import OutputError, first_line


def is_one_of_several() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def local_rank() -> int | None:
    return int(os.environ.get("LOCAL_RANK", 0)) if is_one_of_several() else None


def lost_contact(error: Exception) -> OutputError:
    return OutputError(
        f"Lost contact with the other ranks: {first_line(error)}",
        "Finished work is kept; run the same command to continue.",
    )


def rank_threads(threads: int | None, cores: int) -> int | None:
    """The threads that were asked for, or else this rank's share of the machine's cores."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not threads and neighbours > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        return max(1, cores // neighbours)  # torchrun sets OMP_NUM_THREADS=1 by default
    return threads


def is_follower() -> bool:
    return is_one_of_several() and os.environ.get("RANK", "0") != "0"
