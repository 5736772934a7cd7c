"""A pack as a torch data set."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch.utils.data import Dataset

from vqtok.errors import UsageError
from vqtok.storage.locations import PathLike
from vqtok.tokens.captions import caption_in, captions_in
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
        names = (name for index in indexes for name in index.field_names)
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
