"""The record that gives a token folder or a pack one model and one set of settings."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from vqtok.errors import VqtokError, reading
from vqtok.storage.atomic import write_bytes
from vqtok.storage.records import CodebookSize, Part, Positive, Record, Stride
from vqtok.tokens.info import ModelName, Preprocessing, TokenInfo

PACK_INDEX = "vqtok-pack.json"
FOLDER_RECORD = ".vqtok.json"
MODEL_FILE = "model.safetensors"
_FLAGS = {"resize": "size"} | {
    key: key for key in ("filter", "buckets", "crops", "flip", "background", "frame")
}

Layout = Literal["npy", "safetensors", "bare npy", "bare safetensors", "pack"]


class ShardEntry(Part):
    file: Annotated[str, Field(pattern=r"^shard-[0-9a-f-]{1,40}\.safetensors$")]
    samples: Positive


class Collection(Record):
    KIND: ClassVar[str] = "collection"
    VERSION: ClassVar[int] = 2

    layout: Layout
    model: ModelName
    stride: Stride
    codebook_size: CodebookSize
    preprocessing: Preprocessing
    # A hash of where its images were, to tell a changed image from a namesake. A pack of version
    # 1 has none.
    inputs: str = ""
    # The options that say what the inputs mean. An output from before 0.3.0 has none.
    selection: dict[str, Any] | None = None
    # A pack's.
    finished: bool = True
    shards: tuple[ShardEntry, ...] = ()
    classes: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()

    def save(self, folder: Path) -> None:
        name = PACK_INDEX if self.layout == "pack" else FOLDER_RECORD
        write_bytes(folder / name, self.to_json().encode(), durable=True)

    def differences(self, found: "Collection | TokenInfo") -> list[str]:
        pairs: list[tuple[str, object, object]] = []
        if found.model.fingerprint != self.model.fingerprint:
            pairs.append(("model", found.model, self.model))
        if isinstance(found, Collection):
            pairs.append(("format", found.layout, self.layout))
        if found.preprocessing != self.preprocessing:
            for key, flag in _FLAGS.items():
                old, new = (_as_typed(getattr(x.preprocessing, key)) for x in (found, self))
                pairs.append((f"--{flag}", old, new))
        return [f"{name} {old}, not {new}" for name, old, new in pairs if old != new]

    def check_same(self, found: "Collection | TokenInfo", where: object) -> None:
        """Refuse to mix this job's tokens with ones made another way, naming the difference."""
        if differences := self.differences(found):
            raise VqtokError(
                f"{where}: was made with {'; '.join(differences)}. "
                "Use the same settings, or another -o."
            )


def read_collection(folder: Path) -> Collection | None:
    for path in (folder / PACK_INDEX, folder / FOLDER_RECORD):
        with reading(path):
            if path.is_file():
                return Collection.from_json(path.read_bytes(), path)
    return None


def _as_typed(value: object) -> object:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "x".join(map(str, value)) if isinstance(value, tuple) else value or "none"
