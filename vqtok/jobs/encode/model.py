"""Which model goes with an output. It is loaded only if there is something to encode."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from vqtok.errors import VqtokError
from vqtok.images.options import ReadOptions
from vqtok.models.catalog import (
    DEFAULT_MODEL,
    ModelSpec,
    find_model,
    is_bundled,
    model_of,
    name_of,
    recorded_model,
)
from vqtok.models.file import ModelInfo, read_model_info
from vqtok.storage.locations import Location, local_copy
from vqtok.storage.remote import Url
from vqtok.tokens.collection import MODEL_FILE, Collection, Layout
from vqtok.tokens.info import Preprocessing

if TYPE_CHECKING:
    from vqtok.tokenizer import Tokenizer


class ChosenModel:
    """An output that is being resumed decides which version a name means."""

    def __init__(
        self,
        model: "ModelSpec | Tokenizer | None",
        folder: Location | None,
        found: Collection | None,
        device: str,
        *,
        force: bool,
    ) -> None:
        self._device = device
        self.path: Path | None
        self.info: ModelInfo
        if model is None or isinstance(model, str | os.PathLike | Url):
            self.path = _path_for(model, folder, found, force=force)
            self.info = read_model_info(self.path)
        else:
            self.tokenizer, self.path, self.info = model, model.path, model.info
        self.is_bundled = is_bundled(self.info)

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from vqtok.tokenizer import load

        return load(self.path or "", self._device)

    def record(self, layout: Layout, options: ReadOptions) -> Collection:
        return Collection(
            layout=layout,
            model=name_of(self.info),
            stride=self.info.config.stride,
            codebook_size=self.info.config.codebook_size,
            preprocessing=Preprocessing.of(options),
        )

    def check_decoder(self, pack: Location, index: Collection) -> None:
        if (pack / MODEL_FILE).exists():
            stored = read_model_info(local_copy(pack / MODEL_FILE))
            is_same = stored.weights_sha256 == self.info.weights_sha256
        else:
            is_same = index.model == name_of(self.info)
        if not is_same:
            raise VqtokError(
                f"{pack}: has another decoder than {self.info.name}'s, for the same tokens. "
                "Leave -m out to keep it, or pass --force to replace it."
            )


def _path_for(
    model: ModelSpec | None, folder: Location | None, found: Collection | None, *, force: bool
) -> Path:
    if not (folder and (wanted := found.model if found else recorded_model(folder))):
        return find_model(model or DEFAULT_MODEL)
    # Token files that merely lie in the folder settle the version, but not the model.
    model = model or (None if found else DEFAULT_MODEL)
    paths = model_of(folder, wanted, [model] if model else [], folder)
    if not force:  # of a run's decoders, the one that it began with
        paths.sort(key=lambda path: name_of(read_model_info(path)) != wanted)
    return paths[0]
