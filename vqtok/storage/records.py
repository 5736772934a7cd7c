"""The JSON record by which every vqtok file describes itself, and its safetensors container."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError
from safetensors import SafetensorError, safe_open

from vqtok.errors import VqtokError, cause_of, damaged, first_problem, reading
from vqtok.limits import MAX_CODEBOOK_SIZE
from vqtok.storage.locations import read
from vqtok.storage.npy import ArrayPlace

Positive = Annotated[StrictInt, Field(ge=1)]
Stride = Annotated[StrictInt, Field(ge=1, le=256)]
CodebookSize = Annotated[StrictInt, Field(ge=2, le=MAX_CODEBOOK_SIZE)]

METADATA_KEY = "vqtok"
_MOST_HEADER_BYTES = 100_000_000  # as in the library
INTEGER_DTYPES = {f"{k.upper()}{8 * size}": f"<{k}{size}" for k in "iu" for size in (1, 2, 4, 8)}
_KINDS = {
    "tokens": ("a token file", "Give it to decode or stats as an input."),
    "model": ("a model", "Name it with `model`."),
    "export": ("an export", "Give it to decode."),
    "checkpoint": ("a training checkpoint", "Continue it by training with `resume=True`."),
    "shard": ("one shard of a pack", "Give the pack's folder."),
    "unit": ("the manifest of a part of a pack", "Give the pack's folder."),
    "collection": ("the index of a token folder or pack", "Give the folder."),
}
_to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode


class Part(BaseModel):
    """Unknown keys are ignored, so a later release can add some."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Record(Part):
    """Written as `VERSION`, and read at that version or any earlier one."""

    KIND: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def to_json(self) -> str:
        return _to_json({"kind": self.KIND, "format_version": self.VERSION, **self.to_fields()})

    def to_fields(self) -> dict[str, Any]:
        return self.model_dump()

    @classmethod
    def from_json(cls, text: str | bytes, name: object) -> Self:
        try:
            fields = json.loads(text)
            kind, version = fields["kind"], fields["format_version"]
            if type(version) is not int or version < 1:
                raise ValueError
            is_known = kind in _KINDS
        except (ValueError, TypeError, KeyError, RecursionError):
            raise damaged(name, "its vqtok metadata is unreadable") from None
        if is_known and kind != cls.KIND:
            actual, advice = _KINDS[kind]
            raise VqtokError(f"{name}: is {actual}, not {_KINDS[cls.KIND][0]}. {advice}")
        if version > cls.VERSION:
            raise VqtokError(
                f"{name}: has format version {version}, and this vqtok reads up to "
                f"{cls.VERSION}. Upgrade vqtok."
            )
        if not is_known:
            raise damaged(name, "its vqtok metadata is of no known kind")
        return cls.from_fields(fields, name)

    @classmethod
    def from_fields(cls, fields: dict[str, Any], name: object) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            if unknown := [e["loc"] for e in error.errors() if e["type"] == "extra_forbidden"]:
                raise VqtokError(
                    f"{name}: has the setting {'.'.join(map(str, unknown[0]))}, which this vqtok "
                    "does not know. Upgrade vqtok."
                ) from None
            raise damaged(name, first_problem(error)) from None


def safetensors_bytes(tensors: dict[str, np.ndarray], record: Record | None) -> bytes:
    # One key only: safetensors orders several at random, and equal files should be equal bytes.
    metadata = {METADATA_KEY: record.to_json()} if record else None
    contiguous = {name: np.asarray(values, order="C") for name, values in tensors.items()}
    return safetensors.numpy.save(contiguous, metadata)


@contextmanager
def open_safetensors(path: Path) -> Iterator[tuple[Any, str | None]]:
    """The memory-mapped file and its vqtok metadata, if it has any."""
    with reading(path), path.open("rb") as raw:
        if not raw.read(1):
            raise VqtokError(f"{path}: the file is empty. Copy or write it again.")
    try:
        file = safe_open(path, framework="np")
    except (SafetensorError, OSError, UnicodeError) as error:
        raise VqtokError(
            f"{path}: truncated, damaged or not a safetensors file ({cause_of(error)}). "
            "Check the path, or copy it again."
        ) from error
    with file:
        yield file, (file.metadata() or {}).get(METADATA_KEY)


def kind_of_file(path: Path) -> str | None:
    """What a safetensors file says that it is."""
    with (
        suppress(VqtokError, ValueError, LookupError, TypeError),
        open_safetensors(path) as (_, text),
    ):
        return json.loads(text or "")["kind"]
    return None


def locate_tensors(path: Path) -> dict[str, ArrayPlace]:
    """Where the integer tensors of a file lie. The library can only copy them whole."""
    return parse_header(lambda start, size: read(path, start, size), path)[0]


def parse_header(
    read_bytes: Callable[[int, int], bytes], name: object
) -> tuple[dict[str, ArrayPlace], str]:
    """The integer tensors and the vqtok metadata of a file, which may be at a URL."""
    try:
        if (length := int.from_bytes(read_bytes(0, 8), "little")) > _MOST_HEADER_BYTES:
            raise ValueError
        header = json.loads(read_bytes(8, length))
        metadata, places = header.pop("__metadata__", None) or {}, {}
        for key, entry in header.items():
            if entry["dtype"] in INTEGER_DTYPES:
                start, end = (8 + length + offset for offset in entry["data_offsets"])
                dtype = np.dtype(INTEGER_DTYPES[entry["dtype"]])
                places[key] = place = ArrayPlace(start, tuple(entry["shape"]), dtype)
                numbers = (start, *place.shape)
                if place.end != end or not all(
                    type(n) is int and 0 <= n < 1 << 40 for n in numbers
                ):
                    raise ValueError
        return places, str(metadata.get(METADATA_KEY, ""))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise damaged(name, "its safetensors header is unreadable") from None
