"""The shape of a model: all that is needed to rebuild its network."""

import math
from itertools import pairwise
from typing import Annotated, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

from vqtok.limits import MAX_PARAMETERS
from vqtok.storage.records import CodebookSize, Stride

NativeStride = Literal[4, 8, 16]
LatentDim = Annotated[StrictInt, Field(ge=1, le=256)]
Widths = Annotated[
    tuple[Annotated[StrictInt, Field(ge=1, le=2048)], ...], Field(min_length=1, max_length=4)
]
Blocks = Annotated[
    tuple[Annotated[StrictInt, Field(ge=0, le=32)], ...], Field(min_length=1, max_length=4)
]
Levels = Annotated[
    tuple[Annotated[StrictInt, Field(ge=2, le=256)], ...], Field(min_length=1, max_length=20)
]
Kinds = Annotated[tuple[Literal["plain", "gated"], ...], Field(min_length=1, max_length=4)]
Side = Literal["encoder", "decoder"]
# A block's weights, over its width squared.
_BLOCK_WEIGHTS = {"plain": 10, "gated": 6}


class ModelConfig(BaseModel):
    """Widths, blocks and kinds are per stage, finest first; the last stage is the token grid.

    An unknown key is refused, since it may stand for another network.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    stride: NativeStride
    codebook_size: CodebookSize
    latent_dim: LatentDim
    encoder_widths: Widths
    encoder_blocks: Blocks
    decoder_widths: Widths
    decoder_blocks: Blocks
    quantizer: Literal["vq", "fsq"] = "vq"
    lookup: Literal["euclidean", "cosine"] = "euclidean"
    levels: Levels | None = None
    encoder_kinds: Kinds | None = None  # None is plain throughout
    decoder_kinds: Kinds | None = None
    has_dial: StrictBool = False
    has_twin: StrictBool = False  # the dial blends two sets of the decoder's weights

    def stages(self, side: Side) -> list[tuple[int, int, str]]:
        """Each stage's width, number of blocks and kind of block."""
        widths, blocks, kinds = (
            getattr(self, f"{side}_{k}") for k in ("widths", "blocks", "kinds")
        )
        kinds = kinds or ["plain"] * len(widths)
        if not len(widths) == len(blocks) == len(kinds):
            raise ValueError(f"{side}_widths, {side}_blocks and {side}_kinds must be equally long")
        return list(zip(widths, blocks, kinds, strict=True))

    def least_parameters(self) -> int:
        """The codebook, blocks and resampling layers: nearly all, and known without building."""
        count = 0 if self.levels else self.codebook_size * self.latent_dim
        for stages in [self.stages("encoder"), *[self.stages("decoder")] * (1 + self.has_twin)]:
            count += sum(_BLOCK_WEIGHTS[kind] * width**2 * n for width, n, kind in stages)
            count += sum(16 * fine[0] * coarse[0] for fine, coarse in pairwise(stages))
        return count

    @model_validator(mode="after")
    def _check(self) -> Self:
        for side in get_args(Side):
            if 2 ** len(self.stages(side)) > self.stride:
                raise ValueError(f"{side}_widths has too many stages for stride {self.stride}")
        if (parameters := self.least_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"{parameters:,} parameters is over the limit of {MAX_PARAMETERS:,}")
        if (self.quantizer == "fsq") != (self.levels is not None):
            raise ValueError("levels and quantizer = fsq go together")
        if self.levels and (
            (self.codebook_size, self.latent_dim) != (math.prod(self.levels), len(self.levels))
        ):
            raise ValueError("FSQ's levels decide codebook_size and latent_dim, so leave those out")
        if self.has_twin and not self.has_dial:
            raise ValueError("has_twin needs has_dial")
        if self.lookup == "cosine" and self.latent_dim == 1:
            raise ValueError("cosine lookup needs a latent_dim of at least 2")
        return self


Score = Literal["euclidean", "cosine", "dot", "low bits", "high bits"]
Width = Annotated[StrictInt, Field(ge=1, le=4096)]
_HALVING, _DOUBLING = ("down", "centred down", "pool"), ("up", "shuffle")


class Layer(NamedTuple):
    kind: Literal[
        "conv",
        "block",
        "block without input",
        "attention",
        "down",
        "centred down",
        "pool",
        "up",
        "shuffle",
        "adaptive norm",
        "head",
    ]
    inputs: Width
    outputs: Width
    kernel: Literal[1, 3] = 1
    bias: StrictBool = True


Layers = Annotated[tuple[Layer, ...], Field(min_length=1, max_length=256)]


class VqganConfig(BaseModel):
    """An imported model: its layers in the order that they run, and how a code is chosen."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    has_dial: ClassVar[bool] = False

    architecture: Literal["vqgan"]
    codebook_size: CodebookSize
    score: Score  # for bits, whether the first channel is the lowest or the highest
    has_unit_codes: StrictBool  # the decoder gets them normalised, whatever the score
    pixel_range: tuple[Literal[-1, 0], Literal[1]]
    groups: Width
    has_spatial_norm: StrictBool
    encoder: Layers
    decoder: Layers

    @property
    def stride(self) -> int:
        return 1 << sum(layer.kind in _HALVING for layer in self.encoder)

    @property
    def latent_dim(self) -> int:
        return self.encoder[-1].outputs

    @model_validator(mode="after")
    def _check(self) -> Self:
        layers = (*self.encoder, *self.decoder)
        if [3, *(layer.outputs for layer in layers)] != [*(layer.inputs for layer in layers), 3]:
            raise ValueError("its layers do not lead from RGB through one another to RGB")
        if not self.stride == 1 << sum(layer.kind in _DOUBLING for layer in self.decoder) <= 256:
            raise ValueError("its encoder's stride is not its decoder's")
        if self.score.endswith("bits") and self.codebook_size != 2**self.latent_dim:
            raise ValueError("its bits do not give its codebook size")
        if any(layer.inputs % self.groups for layer in layers if layer.kind == "head"):
            raise ValueError(f"its widths do not divide into {self.groups} groups")
        if self.codebook_size * self.latent_dim > MAX_PARAMETERS:
            raise ValueError(f"its codebook has over {MAX_PARAMETERS:,} values")
        return self


class WrappedConfig(BaseModel):
    """All that is known of a module from `vqtok.wrap`. It is never stored."""

    model_config = ConfigDict(frozen=True)
    has_dial: ClassVar[bool] = False

    stride: Stride
    codebook_size: CodebookSize


AnyConfig = ModelConfig | VqganConfig | WrappedConfig
