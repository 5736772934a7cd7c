"""Batches of one shape from a TokenDataset, shared among the ranks of a distributed program."""

import math
import sys
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from torch.utils.data import DistributedSampler, Sampler

from vqtok.distributed import default_group
from vqtok.errors import UsageError
from vqtok.tokens.dataset import TokenDataset


class _BatchSize(int):
    """Lightning rebuilds a batch sampler from its batch size alone, so that carries the rest."""

    sampler: "BucketSampler"


class BucketSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler`, whose every batch holds grids of one shape.

    In a distributed program every rank gets as many batches as the others: a few are repeated,
    or left out with `drop_last`. Call `set_epoch` before each epoch for a new order. Accelerate
    and Lightning call it for you.
    """

    def __init__(
        self,
        dataset: TokenDataset,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if batch_size < 1:
            raise UsageError("`batch_size` must be at least 1.")
        self._batch_size, self.drop_last, self.epoch = int(batch_size), drop_last, 0
        self.shuffle, self.seed = shuffle, seed
        self._rank, self._world_size = rank, world_size
        self._buckets: list[np.ndarray]
        if isinstance(dataset, Sampler) and isinstance(batch_size, _BatchSize):
            self._copy(batch_size.sampler, injected=dataset)
        else:
            self._buckets = _buckets(dataset.shapes())
        if world_size is not None:
            self._share()

    @property
    def batch_size(self) -> int | None:
        """Told a size, Accelerate would drop the short batches that end the buckets."""
        if (wrapper := _calling_wrapper()) is not None:
            wrapper.even_batches = False  # ours are even, and older versions refuse it with no size
            return None
        size = _BatchSize(self._batch_size)
        size.sampler = self
        return size

    @property
    def sampler(self) -> Self:
        """Where Accelerate and Lightning look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self._turns(_calling_wrapper()))

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches(self._turns(_calling_wrapper()))

    def _batches(self, turns: range) -> Iterator[list[int]]:
        rng, size = np.random.default_rng([self.seed, self.epoch]), self._batch_size
        batches = []
        for bucket in self._buckets:
            members = rng.permutation(bucket) if self.shuffle else bucket
            count = self._divided(len(bucket), size)
            batches += [members[n * size : (n + 1) * size] for n in range(count)]
        order = rng.permutation(len(batches)) if self.shuffle else np.arange(len(batches))
        for turn in turns:
            yield batches[order[turn % len(order)]].tolist()

    def _turns(self, wrapper: Any) -> range:
        """This rank's places in the epoch's order. Accelerate gets all, and divides them itself."""
        rank, world_size = (0, wrapper.num_processes) if wrapper is not None else self._share()
        batches = sum(self._divided(len(bucket), self._batch_size) for bucket in self._buckets)
        end = self._divided(batches, world_size) * world_size
        return range(rank, end, world_size if wrapper is None else 1)

    def _share(self) -> tuple[int, int]:
        """Asked when it is needed, since a loader is often made before the process group."""
        group = default_group()
        rank = group.rank if self._rank is None else self._rank
        world_size = group.size if self._world_size is None else self._world_size
        if not 0 <= rank < world_size:
            raise UsageError(f"`rank` must be from 0 to {world_size - 1}, not {rank}.")
        return rank, world_size

    def _copy(self, original: "BucketSampler", injected: Sampler[int]) -> None:
        self._buckets, self.shuffle, self.seed = original._buckets, original.shuffle, original.seed
        self._rank, self._world_size = original._rank, original._world_size
        if isinstance(injected, DistributedSampler) and self._world_size is None:
            self._rank, self._world_size = injected.rank, injected.num_replicas

    def _divided(self, count: int, parts: int) -> int:
        return count // parts if self.drop_last else math.ceil(count / parts)


def _buckets(shapes: np.ndarray) -> list[np.ndarray]:
    keys = shapes[:, 0] << 32 | shapes[:, 1]
    order = keys.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _calling_wrapper() -> Any:
    """Accelerate's wrapper, if it is the caller of the sampler's method.

    `prepare` wraps a batch sampler without telling it. Whether Accelerate is loaded would not do,
    since a program may leave its loader unprepared.
    """
    caller = sys._getframe(2)
    if not caller.f_globals.get("__name__", "").startswith("accelerate."):
        return None
    owner = caller.f_locals.get("self")
    return owner if type(owner).__name__ == "BatchSamplerShard" else None
