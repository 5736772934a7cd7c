"""The shape of a model: all that is needed to rebuild its network."""

import math
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from vqtok.limits import MAX_CODEBOOK_SIZE, MAX_PARAMETERS

Stride = Literal[4, 8, 16]
CodebookSize = Annotated[StrictInt, Field(ge=2, le=MAX_CODEBOOK_SIZE)]
LatentDim = Annotated[StrictInt, Field(ge=1, le=256)]
Widths = Annotated[
    tuple[Annotated[StrictInt, Field(ge=1, le=2048)], ...], Field(min_length=1, max_length=4)
]
Blocks = Annotated[
    tuple[Annotated[StrictInt, Field(ge=0, le=32)], ...], Field(min_length=1, max_length=4)
]
Levels = Annotated[
    tuple[Annotated[StrictInt, Field(ge=3, le=256)], ...], Field(min_length=1, max_length=12)
]


class ModelConfig(BaseModel):
    """Widths and blocks are per stage, finest first; the last stage is the token grid."""

    model_config = ConfigDict(frozen=True)

    stride: Stride
    codebook_size: CodebookSize
    latent_dim: LatentDim
    encoder_widths: Widths
    encoder_blocks: Blocks
    decoder_widths: Widths
    decoder_blocks: Blocks
    quantizer: Literal["vq", "fsq"] = "vq"
    lookup: Literal["euclidean", "cosine"] = "euclidean"
    levels: Levels | None = None

    def least_parameters(self) -> int:
        """The codebook, blocks and resampling layers: nearly all, and known without building."""
        count = 0 if self.levels else self.codebook_size * self.latent_dim
        for widths, blocks in (
            (self.encoder_widths, self.encoder_blocks),
            (self.decoder_widths, self.decoder_blocks),
        ):
            count += sum(10 * width**2 * n for width, n in zip(widths, blocks, strict=True))
            count += sum(16 * fine * coarse for fine, coarse in pairwise(widths))
        return count

    @model_validator(mode="after")
    def _check(self) -> Self:
        for side, widths, blocks in (
            ("encoder", self.encoder_widths, self.encoder_blocks),
            ("decoder", self.decoder_widths, self.decoder_blocks),
        ):
            if len(widths) != len(blocks):
                raise ValueError(f"{side}_widths and {side}_blocks must be equally long")
            if 2 ** len(widths) > self.stride:
                raise ValueError(f"{side}_widths has too many stages for stride {self.stride}")
        if (parameters := self.least_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"{parameters:,} parameters is over the limit of {MAX_PARAMETERS:,}")
        if (self.quantizer == "fsq") != (self.levels is not None):
            raise ValueError("levels and quantizer = fsq go together")
        if self.levels and (
            (self.codebook_size, self.latent_dim) != (math.prod(self.levels), len(self.levels))
        ):
            raise ValueError("FSQ's levels decide codebook_size and latent_dim, so leave those out")
        if self.lookup == "cosine" and self.latent_dim == 1:
            raise ValueError("cosine lookup needs a latent_dim of at least 2")
        return self
