"""Collectives that keep ranks in step, and do nothing in a single process."""

from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if is_distributed():
        dist.all_reduce(tensor)
    return tensor


def from_first_rank(tensor: Tensor) -> Tensor:
    if is_distributed():
        dist.broadcast(tensor, 0)
    return tensor


def wait_for_ranks() -> None:
    if is_distributed():
        dist.barrier()


def gather_objects(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    values = [value] * world_size()
    if is_distributed():
        dist.all_gather_object(values, value)
    return values
