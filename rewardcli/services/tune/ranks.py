"""Shares the work of tuning among torchrun's ranks. Alone, a process does all of it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from rewardcli.models.weights import NotFiniteError
from rewardcli.torchrun import is_one_of_several, lost_contact

T = TypeVar("T")
U = TypeVar("U")

_PATIENCE = timedelta(days=1)  # the others wait while rank 0 checks a round or writes the result


class Ranks:
    def __init__(self) -> None:
        is_joined = dist.is_available() and dist.is_initialized() and is_one_of_several()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def agreed(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result."""
        box: list[Any] = [work() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(box, 0)
        result: T = box[0]
        return result

    def shared(self, work: Callable[[Sequence[T]], Sequence[U]], items: Sequence[T]) -> list[U]:
        """Each rank works on its share of the items, and every rank gets all of the results."""
        try:
            parts: list[Any] = [work(items[self.share(len(items))])] * self.size
        except NotFiniteError as error:  # all ranks must undo the round together
            parts = [error] * self.size
        if self.size > 1:
            dist.all_gather_object(parts, parts[0])
        if errors := [part for part in parts if isinstance(part, NotFiniteError)]:
            raise errors[0]
        return [result for part in parts for result in part]

    def share(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def summed(self, values: torch.Tensor) -> torch.Tensor:
        values = values.cpu()
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def parallel(self, module: nn.Module) -> nn.Module:
        """The module, with its gradients averaged over the ranks."""
        if self.size == 1:
            return module
        # A mixture of experts leaves some of its weights out of a step.
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)


@contextmanager
def joining(device: torch.device) -> Iterator[Ranks]:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # or else every rank would also open a context on GPU 0
    if not is_one_of_several() or dist.is_initialized():
        yield Ranks()
        return
    try:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        stdout = os.dup(1)
        os.dup2(2, 1)  # torch 2.10's Gloo prints a greeting, which would spoil --json
        try:
            dist.init_process_group(backend, timeout=_PATIENCE)
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        yield Ranks()
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        raise lost_contact(error) from error
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
