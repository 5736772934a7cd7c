"""Which model goes with an output. It is loaded only if there is something to encode."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from vqtok.errors import VqtokError
from vqtok.jobs.encode.settings import Settings
from vqtok.models import public
from vqtok.models.catalog import (
    DEFAULT_MODEL,
    Model,
    ModelSpec,
    find_model,
    info_of,
    is_bundled,
    model_of,
    name_of,
    recorded_model,
)
from vqtok.models.config import WrappedConfig
from vqtok.models.file import check_precision, options_for, read_model_info
from vqtok.storage.locations import Location, local_copy
from vqtok.tokens.collection import MODEL_FILE, Collection, Layout
from vqtok.tokens.info import Preprocessing

if TYPE_CHECKING:
    from vqtok.tokenizer import Tokenizer


class ChosenModel:
    """An output that is being resumed decides which version a name means."""

    def __init__(
        self, settings: Settings, folder: Location | None, found: Collection | None
    ) -> None:
        self._settings = settings
        self._model = _model_for(settings.model, folder, found, force=settings.request.force)
        self.path = (
            self._model if isinstance(self._model, Path) else getattr(self._model, "path", None)
        )
        self.info = info_of(self._model)
        check_precision(settings.precision)
        self.options = options_for([self.info], settings.options, settings.filter)
        # A pack holds a copy of any model that has a file and cannot be had by its name.
        is_public = self.path is not None and self.path == public.cached(self.info.name)
        is_wrapped = isinstance(self.info.config, WrappedConfig)
        self.needs_copy = not (is_bundled(self.info) or is_public or is_wrapped)

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from vqtok.tokenizer import load

        return load(self._model, self._settings.device, precision=self._settings.precision)

    @property
    def preprocessing(self) -> Preprocessing:
        precision = self._settings.precision
        if precision == "auto" and not isinstance(self._model, Path):
            precision = self.tokenizer.precision
        return Preprocessing.of(self.options, precision)

    def record(self, layout: Layout) -> Collection:
        return Collection(
            layout=layout,
            model=name_of(self.info),
            stride=self.info.config.stride,
            codebook_size=self.info.config.codebook_size,
            preprocessing=self.preprocessing,
        )

    def check_decoder(self, pack: Location, index: Collection) -> None:
        if (pack / MODEL_FILE).exists():
            stored = read_model_info(local_copy(pack / MODEL_FILE))
            is_same = stored.weights_sha256 == self.info.weights_sha256
        else:
            own = name_of(self.info)
            is_same = index.model.weights == own.weights if own.weights else index.model == own
        if not is_same:
            raise VqtokError(
                f"{pack}: has another decoder than {self.info.name}'s, for the same tokens. "
                "Leave `model` out to keep it, or pass `force=True` to replace it."
            )


def _model_for(
    model: ModelSpec | None, folder: Location | None, found: Collection | None, *, force: bool
) -> Model:
    if not (folder and (wanted := found.model if found else recorded_model(folder))):
        return find_model(model or DEFAULT_MODEL)
    # Token files that merely lie in the folder settle the version, but not the model.
    model = model or (None if found else DEFAULT_MODEL)
    paths = model_of(folder, wanted, [model] if model else [], folder)
    if not force:  # of a run's decoders, the one that it began with
        paths.sort(key=lambda path: name_of(info_of(path)) != wanted)
    return paths[0]
