"""The record that gives a token folder or a pack one model and one set of settings."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from vqtok.errors import VqtokError, reading
from vqtok.storage.atomic import write_bytes
from vqtok.storage.locations import Location
from vqtok.storage.records import CodebookSize, Part, Positive, Record, Stride
from vqtok.storage.remote import Url
from vqtok.tokens.info import ModelName, Preprocessing, TokenInfo
from vqtok.tokens.splits import SPLITS

PACK_INDEX = "vqtok-pack.json"
FOLDER_RECORD = ".vqtok.json"
MODEL_FILE = "model.safetensors"
_OPTIONS = {"resize": "size"} | {
    key: key for key in ("filter", "buckets", "crops", "flip", "background", "frame", "precision")
}

Layout = Literal["npy", "safetensors", "bare npy", "bare safetensors", "pack"]


class ShardEntry(Part):
    file: Annotated[str, Field(pattern=r"^shard-[0-9a-f-]{1,40}\.safetensors$")]
    samples: Positive
    # Since version 3, so that opening a pack reads no shard.
    size: int | None = None  # in bytes
    splits: dict[str, int] = Field(default_factory=dict)
    unsplit: tuple[int, int, int] | None = None  # the other samples, by the split of their hash


class InputRecord(Part):
    """How an input's samples were named, and with which options they were read."""

    prefix: str = ""
    layout_prefix: str = ""
    selection: dict[str, Any] | None = None


class Collection(Record):
    KIND: ClassVar[str] = "collection"
    VERSION: ClassVar[int] = 3

    layout: Layout
    model: ModelName
    stride: Stride
    codebook_size: CodebookSize
    preprocessing: Preprocessing
    # By a hash of where each input was, which tells a changed image from a name collision.
    # Version 2 had one hash of all its `inputs`, and version 1 none.
    places: dict[str, InputRecord] = Field(default_factory=dict)
    inputs: str = ""
    # The latest options that say what the inputs mean. There were none before version 3.
    selection: dict[str, Any] | None = None
    # A pack's.
    finished: bool = True
    shards: tuple[ShardEntry, ...] = ()
    classes: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()
    hashed_splits: bool = False
    fields: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Location) -> Self | None:
        """Token folders are never at a URL."""
        for name in (PACK_INDEX,) if isinstance(folder, Url) else (PACK_INDEX, FOLDER_RECORD):
            with reading(path := folder / name):
                if path.is_file():
                    return cls.from_json(path.read_bytes(), path)
        return None

    @property
    def has_hashed_splits(self) -> bool:
        """Whether a sample without a split gets one by its hash, and not the training split."""
        return self.hashed_splits or not self.splits

    @property
    def split_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*(SPLITS if self.has_hashed_splits else ()), *self.splits)))

    @property
    def records_inputs(self) -> bool:
        """Version 1 recorded neither its inputs nor its fields."""
        return bool(self.inputs or self.places)

    @property
    def field_names(self) -> tuple[str, ...]:
        """Version 1 knew only these."""
        return self.fields if self.records_inputs else ("cls", "json", "txt")

    def save(self, folder: Path) -> None:
        """As a token folder's record."""
        write_bytes(folder / FOLDER_RECORD, self.to_json().encode(), durable=True)

    def differences(self, found: "Collection | TokenInfo") -> list[str]:
        pairs: list[tuple[str, object, object]] = []
        if found.model.fingerprint != self.model.fingerprint:
            pairs.append(("model", found.model, self.model))
        if isinstance(found, Collection):
            pairs.append(("format", found.layout, self.layout))
        if found.preprocessing != self.preprocessing:
            for key, option in _OPTIONS.items():
                old, new = (_as_typed(getattr(x.preprocessing, key)) for x in (found, self))
                pairs.append((f"`{option}`", old, new))
        return [f"{name} {old}, not {new}" for name, old, new in pairs if old != new]

    def check_same(self, found: "Collection | TokenInfo", where: object) -> None:
        """Refuse to mix this job's tokens with ones made another way, naming the difference."""
        if differences := self.differences(found):
            raise VqtokError(
                f"{where}: was made with {'; '.join(differences)}. "
                "Use the same settings, or another `output`."
            )


def _as_typed(value: object) -> object:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "x".join(map(str, value)) if isinstance(value, tuple) else value or "none"
