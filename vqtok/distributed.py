"""The processes that share a job. All distributed code is here."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from vqtok.errors import UsageError, VqtokError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

# Ranks of a bulk job may finish hours apart. torchrun ends the rest if one of them dies.
_TIMEOUT = timedelta(days=7)
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def is_launched() -> bool:
    """Whether torchrun or its like started this process. A stray RANK alone does not say so."""
    is_set = all(map(os.environ.get, _LAUNCH_VARIABLES)) and os.environ["WORLD_SIZE"] != "1"
    return is_set and not _is_child_of_rank(os.getppid())


@cache
def _is_child_of_rank(parent: int) -> bool:
    """It then has that rank's variables, but the other ranks do not wait for it. A shell script
    that torchrun runs is no such parent. Only Linux tells.
    """
    own = {f"{name}={os.environ.get(name)}".encode() for name in ("RANK", "LOCAL_RANK")}
    with suppress(OSError, ValueError):
        while own <= set(Path(f"/proc/{parent}/environ").read_bytes().split(b"\0")):
            if Path(os.readlink(f"/proc/{parent}/exe")).name.startswith("python"):
                return True
            parent = int(Path(f"/proc/{parent}/stat").read_text().rpartition(")")[2].split()[1])
    return False


def is_main_process() -> bool:
    return not is_launched() or os.environ["RANK"] == "0"


@dataclass(eq=False)
class ProcessGroup:
    """The ranks of a job. With one rank, every method does its work alone."""

    rank: int = 0
    size: int = 1
    objects: Any = None  # for Python objects, with a long timeout
    tensors: Any = None  # the device's own process group; None is the default one

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            _collectives().all_gather_object(values, value, self.objects)
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def run_on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. One's error is raised on all, so that none hangs."""
        if self.size == 1:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except VqtokError as error:
            outcome = error
        outcomes = self.all_gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, VqtokError):
                raise outcome
        return outcomes

    def run_on_main(self, work: Callable[[], T]) -> T:
        """The main rank does `work`, and all get its result."""
        results: list[Any] = self.run_on_each(lambda: work() if self.is_main else None)
        return results[0]

    def all_reduce(self, tensor: "torch.Tensor") -> "torch.Tensor":
        if self.size > 1:
            _collectives().all_reduce(tensor, group=self.tensors)
        return tensor

    def broadcast(self, tensor: "torch.Tensor") -> "torch.Tensor":
        if self.size > 1:
            _collectives().broadcast(tensor, 0, self.tensors)
        return tensor

    def average(self, tensors: Sequence["torch.Tensor"]) -> list["torch.Tensor"]:
        """Each tensor's mean over the ranks, in one exchange."""
        if self.size == 1:
            return list(tensors)
        import torch

        flat = self.all_reduce(torch.cat([tensor.reshape(-1) for tensor in tensors])) / self.size
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


SINGLE_PROCESS = ProcessGroup()


def default_group() -> ProcessGroup:
    """The ranks of the host program's own process group, if it has one."""
    dist = _collectives()
    return ProcessGroup(dist.get_rank(), dist.get_world_size()) if _has_group() else SINGLE_PROCESS


@contextmanager
def process_group(
    distributed: bool, device: "torch.device | None" = None
) -> Iterator[ProcessGroup]:
    """Join the other ranks in groups of our own. Give `device` to exchange tensors on it."""
    if not distributed:
        yield SINGLE_PROCESS
        return
    dist, is_guest = _collectives(), _has_group()
    if not is_guest:
        if not all(map(os.environ.get, _LAUNCH_VARIABLES)):
            raise UsageError("distributed=True needs a process group. Start it with torchrun.")
        dist.init_process_group("gloo", timeout=_TIMEOUT)
    group = ProcessGroup(dist.get_rank(), dist.get_world_size())
    try:
        group.objects = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        if device is not None:
            # With torch's own timeout: in training, a silent rank is a fault.
            group.tensors = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
        yield group
    finally:
        # A group's threads end with its last reference. Left until Python exits, they abort it.
        for name in ("tensors", "objects"):
            if getattr(group, name) is not None:
                dist.destroy_process_group(getattr(group, name))
                setattr(group, name, None)
        if not is_guest:
            dist.destroy_process_group()


def _has_group() -> bool:
    return _collectives().is_available() and _collectives().is_initialized()


def _collectives() -> Any:
    import torch.distributed  # not at the top, since --help and reading workers need no torch

    return torch.distributed
