"""A pack as a torch data set, and batches of one shape from it."""

import math
from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from vqtok.distributed import default_group
from vqtok.errors import UsageError
from vqtok.sources.annotation import caption_in, captions_in
from vqtok.storage.locations import PathLike
from vqtok.tokens.collection import Collection
from vqtok.tokens.file import Tokens
from vqtok.tokens.info import Encoded
from vqtok.tokens.pack import Packs, pack_locations


class Item(TypedDict):
    tokens: torch.Tensor  # (h, w) int64, plus the offset
    name: str
    caption: str
    label: int  # -1 if it has none
    fields: NotRequired[dict[str, str]]


class TokenDataset(Dataset[Item]):
    """Random access to a pack or several, one item a picture. Safe in a multi-worker DataLoader.

    Of several views it serves `view`, or else one drawn with torch's generator. With `fields`,
    each item has every stored field, empty where the sample lacks it.
    """

    def __init__(
        self,
        path: PathLike | Sequence[PathLike],
        *,
        split: str | None = None,
        offset: int = 0,
        view: int | None = None,
        fields: bool = False,
    ) -> None:
        self._packs = Packs(pack_locations(path), split)
        index, indexes = self._packs.index, [pack.index for pack in self._packs.packs]
        self.codebook_size, self.stride, self.model = index.codebook_size, index.stride, index.model
        self.classes = self._packs.classes
        self.views = min(index.preprocessing.views for index in indexes)
        self.offset, self.view = offset, view
        if view is not None and not 0 <= view < self.views:
            raise UsageError(
                f"view={view}: the pack has none. Choose one from 0 to {self.views - 1}."
            )
        names = (name for index in indexes for name in _field_names(index))
        self._fields = dict.fromkeys(names, "") if fields else None

    def __len__(self) -> int:
        return len(self._packs)

    def __getitem__(self, index: int) -> Item:
        encoded, label = self._packs.read(index)
        item: Item = {
            "tokens": torch.from_numpy(np.add(self._view_of(encoded), self.offset, dtype=np.int64)),
            "name": encoded.name,
            "caption": caption_in(encoded.info.texts),
            "label": label,
        }
        if self._fields is not None:
            item["fields"] = {name: encoded.info.texts.get(name, "") for name in self._fields}
        return item

    def read(self, index: int, view: int | None = None) -> Tokens:
        """One view, by default the fixed or first, with all its metadata and no offset."""
        encoded, _ = self._packs.read(index)
        return Tokens(encoded.grids[(self.view or 0) if view is None else view], encoded.info)

    def captions(self, index: int) -> list[str]:
        """All of an item's captions. Its `caption` is the first."""
        return captions_in(self._packs.read(index)[0].info.texts)

    def shapes(self) -> np.ndarray:
        """(N, 2): each item's rows and columns."""
        return np.concatenate([pack.shapes() for pack in self._packs.packs])

    def _view_of(self, encoded: Encoded) -> np.ndarray:
        if self.view is None and len(encoded.grids) > 1:
            return encoded.grids[int(torch.randint(len(encoded.grids), (), device="cpu"))]
        return encoded.grids[self.view or 0]


def _field_names(index: Collection) -> tuple[str, ...]:
    """Version 1 did not list its fields, and knew only these."""
    return index.fields if index.inputs or index.places else ("cls", "json", "txt")


class BucketSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler`, whose every batch holds grids of one shape.

    In a distributed program every rank gets as many batches as the others: a few are repeated,
    or left out with `drop_last`. Call `set_epoch` before each epoch for a new order.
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
        group = default_group()
        self.rank = group.rank if rank is None else rank
        self.world_size = group.size if world_size is None else world_size
        if batch_size < 1 or not 0 <= self.rank < self.world_size:
            raise UsageError("batch_size must be at least 1, and rank below world_size.")
        self.batch_size, self.shuffle, self.drop_last = batch_size, shuffle, drop_last
        self.seed, self.epoch = seed, 0
        shapes = dataset.shapes()
        keys = shapes[:, 0] << 32 | shapes[:, 1]
        order = keys.argsort(kind="stable")
        self._buckets = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        batches = sum(self._divided(len(bucket), self.batch_size) for bucket in self._buckets)
        return self._divided(batches, self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        rng, size = np.random.default_rng([self.seed, self.epoch]), self.batch_size
        batches = []
        for bucket in self._buckets:
            members = rng.permutation(bucket) if self.shuffle else bucket
            count = self._divided(len(bucket), size)
            batches += [members[n * size : (n + 1) * size] for n in range(count)]
        order = rng.permutation(len(batches)) if self.shuffle else np.arange(len(batches))
        for number in np.resize(order, len(self) * self.world_size)[self.rank :: self.world_size]:
            yield batches[number].tolist()

    def _divided(self, count: int, parts: int) -> int:
        return count // parts if self.drop_last else math.ceil(count / parts)
