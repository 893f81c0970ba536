"""What torchrun's environment says about this process. Needs no torch."""

import os


def is_one_of_several() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def is_follower() -> bool:
    return is_one_of_several() and os.environ.get("RANK", "0") != "0"
