"""A pack as a torch data set."""

import os
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from torch.utils.data import Dataset

from vqtok.tokens.file import Tokens
from vqtok.tokens.pack import Pack


class Sample(TypedDict):
    tokens: torch.Tensor  # (h, w) int64, since torch's embedding rejects uint16
    name: str
    caption: str  # its .txt, else its .cls, else its .json, else ""


class TokenDataset(Dataset[Sample]):
    """Memory-mapped random access to a pack. Safe in a multi-worker DataLoader."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._pack = Pack(Path(path))
        self.codebook_size = self._pack.index.codebook_size
        self.stride = self._pack.index.stride
        self.model = self._pack.index.model

    def __len__(self) -> int:
        return len(self._pack)

    def __getitem__(self, index: int) -> Sample:
        tokens = self.read(index)
        assert tokens.info
        texts = tokens.info.texts
        return {
            "tokens": torch.from_numpy(tokens.grid.astype(np.int64)),
            "name": tokens.info.source.name or "",
            "caption": next((texts[key] for key in ("txt", "cls", "json") if key in texts), ""),
        }

    def read(self, index: int) -> Tokens:
        """The sample with all its metadata: sizes, and every text in `info.texts`."""
        return self._pack.read(index)
