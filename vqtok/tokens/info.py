"""What stored tokens say about themselves."""

from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field, SerializerFunctionWrapHandler, StrictInt, model_serializer

from vqtok.images.options import Filter, ReadOptions
from vqtok.storage.records import CodebookSize, Part, Positive, Record, Stride


class Preprocessing(Part):
    resize: Positive | tuple[Positive, Positive] | None = None
    crop: Literal["centre"] | None = None
    filter: Filter = "lanczos"
    buckets: bool = False
    crops: Positive = 1
    flip: bool = False
    background: str = "#ffffff"
    frame: Positive = 1
    precision: Literal["fp32", "bf16"] = "fp32"

    @model_serializer(mode="wrap")
    def _to_fields(self, dump: SerializerFunctionWrapHandler) -> Any:
        """Shards are named by their bytes, so those from before there was a choice keep theirs."""
        return {k: v for k, v in dump(self).items() if (k, v) != ("precision", "fp32")}

    @classmethod
    def of(cls, options: ReadOptions, precision: str = "fp32") -> "Preprocessing":
        named = {key: getattr(options, key) for key in cls.model_fields if hasattr(options, key)}
        named["precision"] = "bf16" if precision == "bf16" else "fp32"
        return cls(resize=options.size, crop="centre" if options.size else None, **named)

    @property
    def views(self) -> int:
        return self.crops * (1 + self.flip)


class SourceImage(Part):
    name: str | None = None
    width: Positive
    height: Positive
    frames: Positive = 1
    sha256: str


class ModelName(Part):
    name: str
    fingerprint: str
    weights: str | None = None  # the start of `weights_sha256`, unless the model is bundled

    def __str__(self) -> str:
        return f"{self.name} ({self.fingerprint[:12]})"


class TokenInfo(Record):
    """`width` and `height` are those of the picture encoded, which `decode` returns."""

    KIND: ClassVar[str] = "tokens"

    width: Positive
    height: Positive
    stride: Stride
    codebook_size: CodebookSize
    model: ModelName
    source: SourceImage
    preprocessing: Preprocessing
    texts: dict[str, str] = Field(default_factory=dict)
    label: StrictInt | str | None = None  # a number, or a class's name
    split: str | None = None

    @property
    def grid_shape(self) -> tuple[int, int]:
        return -(-self.height // self.stride), -(-self.width // self.stride)


class Encoded(NamedTuple):
    """One sample's tokens, as jobs pass them on."""

    grids: np.ndarray  # (views, h, w), in the stored dtype
    info: TokenInfo

    @property
    def name(self) -> str:
        return self.info.source.name or ""
