"""The caps that keep an audit finite. Where one drops a flow, the review has a gap."""

from enum import Enum

CALLS = 100  # of one function from one root, with different arguments
CALL_DEPTH = 20
CALLEES = 16  # of one call
LOOP_TURNS = 12
NESTING = 8  # of a value
OPERANDS = 64  # of one concatenation
ROOT_RUNS = 32  # of one function: one for each subclass, and one after each discovery
STATEMENTS = 100_000  # run for one root


class Cut(Enum):
    """Why a flow was dropped."""

    CALLS = f"this function is reached with more than {CALLS} different arguments"
    CALL_DEPTH = f"this function hands back text that came through more than {CALL_DEPTH} calls"
    CALLEES = f"this call may go to more than {CALLEES} functions"
    LOOP_TURNS = f"text still spreads after {LOOP_TURNS} turns of this loop"
    NESTING = "text lies too deep inside an object"
    OPERANDS = f"more than {OPERANDS} encodings are joined"
    ROOT_RUNS = f"this function needs more than {ROOT_RUNS} passes, as for so many subclasses"
    STATEMENTS = f"this function and its calls take more than {STATEMENTS:,} steps"
