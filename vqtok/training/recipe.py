"""A recipe: every setting of a training run, checked before any work starts."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from vqtok.errors import UsageError, cause_of, first_problem, reading
from vqtok.images.options import Filter
from vqtok.models.config import Blocks, Kinds, LatentDim, Levels, ModelConfig, NativeStride, Widths
from vqtok.storage.records import CodebookSize
from vqtok.training.defaults import filled, stored_quantizer

Count = Annotated[StrictInt, Field(ge=1, le=10**12)]
Side = Annotated[StrictInt, Field(ge=1, le=4096)]
Amount = Annotated[float, Field(gt=0, le=1e9, strict=True)]
Weight = Annotated[float, Field(ge=0, le=1e9, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1, strict=True)]

Fraction = Annotated[float, Field(ge=0, le=1, strict=True)]
Scales = Annotated[tuple[Fraction, ...], Field(min_length=1, max_length=8)]


class Recipe(BaseModel):
    """None means the default, which may depend on other settings: see `resolved`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str | None = None
    steps: Count | None = None
    minutes: Amount | None = None
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63)] = 0

    stride: NativeStride | None = None
    codebook_size: CodebookSize | None = None
    latent_dim: LatentDim | None = None
    encoder_widths: Widths | None = None
    encoder_blocks: Blocks | None = None
    decoder_widths: Widths | None = None
    decoder_blocks: Blocks | None = None
    encoder_kinds: Kinds | None = None
    decoder_kinds: Kinds | None = None
    has_dial: StrictBool | None = None
    has_twin: StrictBool | None = None
    realism: Fraction | None = None

    quantizer: Literal["vq", "fsq", "lfq", "simvq", "custom"] | None = None
    levels: Levels | None = None
    lookup: Literal["euclidean", "cosine"] | None = None
    gradient: Literal["straight-through", "rotation", "unscaled-rotation", "custom"] | None = None
    update: Literal["ema", "loss"] | None = None
    start: Literal["kmeans", "uniform"] | None = None
    revival: StrictBool | None = None
    beta: Amount | None = None
    gamma: Weight | None = None
    ema_decay: Share | None = None
    entropy_weight: Weight | None = None

    decoder_only: StrictBool = False
    objective: Literal["distortion", "realism"] = "distortion"
    sharp_share: Fraction | None = None
    perceptual_weight: Amount | None = None
    faithful_weight: Amount | None = None
    adversarial_shares: tuple[Weight, Weight, Weight] | None = None
    critic_learning_rate: Amount | None = None
    colour_weight: Weight = 0.0
    loss: Literal["rmse", "mse"] = "rmse"
    ms_ssim_weight: Weight = 0.03
    optimizer: Literal["soap", "adamw"] = "soap"
    learning_rate: Amount | None = None
    weight_decay: Weight = 0.1
    momentum: Share = 0.9
    warmup_steps: Count = 30
    average: Share = 0.0
    compile: StrictBool | None = None
    precision: Literal["auto", "bf16", "fp32"] = "auto"

    batch_size: Side | None = None
    crop_size: Side | None = None
    size: Side | tuple[Side, Side] | None = None
    filter: Filter = "lanczos"
    image_field: str | None = None
    scales: Scales = (1.0,)
    flip: StrictBool = True
    transpose: StrictBool = False
    jitter: StrictBool = False
    flat_share: Share = 0.03
    validation_images: Count = 32
    validate_every: Count | None = None
    memory_gb: Amount | None = None
    checkpoint_minutes: Amount = 2.0

    @classmethod
    def of(cls, settings: dict[str, Any], origin: object = "recipe") -> "Recipe":
        for key in settings.keys() - cls.model_fields.keys():
            nearest = difflib.get_close_matches(key.lower(), cls.model_fields, 1, 0)[0]
            if isinstance(settings[key], dict):
                raise UsageError(f"{origin}: recipes have no [{key}] table. Remove that line.")
            raise UsageError(f"{origin}: unknown key '{key}'. The nearest valid is '{nearest}'.")
        try:
            return cls(**settings)
        except ValidationError as error:
            raise UsageError(f"{origin}: {first_problem(error)}.") from None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Recipe":
        try:
            with reading(path):
                settings = tomllib.loads(Path(path).read_text("utf-8-sig"))
        except UnicodeDecodeError:
            raise UsageError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f'{path}: not valid TOML ({cause_of(error)}). Write lines like update = "ema".'
            ) from None
        if not settings:
            raise UsageError(f"{path}: holds no settings. Write some, or train without a recipe.")
        return cls.of(settings, path)

    def given(self) -> dict[str, Any]:
        """The settings that were chosen, rather than left to their defaults."""
        return self.model_dump(exclude_unset=True, exclude_none=True)

    def override(self, **settings: Any) -> "Recipe":
        """A new length, in steps or minutes, replaces the old one in both."""
        changes = {key: value for key, value in settings.items() if value is not None}
        replaced = {"steps", "minutes"} if changes.keys() & {"steps", "minutes"} else set()
        kept = {key: value for key, value in self.given().items() if key not in replaced}
        return self.of(kept | changes, "options")

    def resolved(self, base: ModelConfig | None = None) -> "Recipe":
        """With every default that applies filled in. `base` is the model being fine-tuned."""
        recipe = self.of(filled(self.model_dump(exclude_none=True), self.given(), base))
        recipe.architecture()
        return recipe

    def architecture(self) -> ModelConfig:
        shape = self.model_dump(include=set(ModelConfig.model_fields), exclude_none=True)
        shape["quantizer"] = stored_quantizer(self.quantizer or "vq", self.levels)
        try:
            return ModelConfig(**shape)
        except ValidationError as error:
            raise UsageError(f"recipe: {first_problem(error)}.") from None
