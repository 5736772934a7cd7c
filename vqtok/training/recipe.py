"""A recipe: every setting of a training run, checked before any work starts."""

import difflib
import math
import operator
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from vqtok.errors import UsageError, cause_of, first_problem, reading
from vqtok.models.config import Blocks, CodebookSize, LatentDim, Levels, ModelConfig, Stride, Widths

Count = Annotated[StrictInt, Field(ge=1, le=10**12)]
Side = Annotated[StrictInt, Field(ge=1, le=4096)]
Amount = Annotated[float, Field(gt=0, le=1e9, strict=True)]
Weight = Annotated[float, Field(ge=0, le=1e9, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1, strict=True)]

# Encoder widths and blocks, then the decoder's.
_NETWORKS = {
    4: ((16, 64), (0, 4), (16, 64), (0, 4)),
    8: ((48, 96), (0, 2), (48, 96), (1, 3)),
    16: ((32, 64, 128), (0, 0, 2), (32, 64, 128), (0, 1, 3)),
}
_NETWORK_KEYS = ("encoder_widths", "encoder_blocks", "decoder_widths", "decoder_blocks")
_VQ_KEYS = ("gradient", "update", "start", "revival", "beta", "gamma", "ema_decay")
_DEFAULT_MINUTES = 5.0
_DEFAULT_LEARNING_RATES = {"soap": 5e-3, "adamw": 1e-3}


class Recipe(BaseModel):
    """None means the default, which may depend on other settings: see `resolved`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str | None = None
    steps: Count | None = None
    minutes: Amount | None = None
    seed: Annotated[StrictInt, Field(ge=0, lt=2**63)] = 0

    stride: Stride | None = None
    codebook_size: CodebookSize | None = None
    latent_dim: LatentDim | None = None
    encoder_widths: Widths | None = None
    encoder_blocks: Blocks | None = None
    decoder_widths: Widths | None = None
    decoder_blocks: Blocks | None = None

    quantizer: Literal["vq", "fsq"] | None = None
    levels: Levels | None = None
    lookup: Literal["euclidean", "cosine"] | None = None
    gradient: Literal["straight-through", "rotation", "unscaled-rotation"] | None = None
    update: Literal["ema", "loss"] | None = None
    start: Literal["kmeans", "uniform"] | None = None
    revival: StrictBool | None = None
    beta: Amount | None = None
    gamma: Weight | None = None
    ema_decay: Share | None = None

    decoder_only: StrictBool = False
    loss: Literal["rmse", "mse"] = "rmse"
    ms_ssim_weight: Weight = 0.03
    optimizer: Literal["soap", "adamw"] = "soap"
    learning_rate: Amount | None = None
    weight_decay: Weight = 0.1
    precision: Literal["auto", "bf16", "fp32"] = "auto"

    batch_size: Side | None = None
    crop_size: Side | None = None
    size: Side | None = None
    flip: StrictBool = True
    flat_share: Share = 0.03
    validation_images: Count = 32
    memory_gb: Amount = 2.0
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
            raise UsageError(f"{path}: holds no settings. Write some, or leave --config out.")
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
        values = self.model_dump(exclude_none=True)
        if base:
            _check_shape_continues(values, base)
            _refuse(values, ["start"], "when --from supplies the codebook")
            values = base.model_dump(exclude_none=True) | values
        elif self.decoder_only:
            raise UsageError("--decoder-only needs a trained encoder. Add --from MODEL.")
        self._fill_shape(values)
        self._fill_quantizer(values, fine_tuning=base is not None)
        if self.steps is None:
            values.setdefault("minutes", _DEFAULT_MINUTES)
        rate = _DEFAULT_LEARNING_RATES[self.optimizer]
        values.setdefault("learning_rate", rate / 10 if base else rate)
        if values.get("crop_size", 0) % values["stride"]:
            raise UsageError(f"crop_size must be a multiple of the stride, {values['stride']}.")
        recipe = self.of(values)
        recipe.architecture()
        return recipe

    def architecture(self) -> ModelConfig:
        try:
            return ModelConfig(**self.model_dump(exclude_none=True))
        except ValidationError as error:
            raise UsageError(f"recipe: {first_problem(error)}.") from None

    @staticmethod
    def _fill_shape(values: dict[str, Any]) -> None:
        network = _NETWORKS[values.setdefault("stride", 8)]
        defaults: dict[str, Any] = dict(zip(_NETWORK_KEYS, network, strict=True))
        if values.setdefault("quantizer", "fsq" if "levels" in values else "vq") == "fsq":
            levels = values.setdefault("levels", (7, 5, 5, 5, 5))
            defaults |= {"codebook_size": math.prod(levels), "latent_dim": len(levels)}
        else:
            defaults |= {"codebook_size": 4096, "latent_dim": 8}
        values.setdefault("lookup", "euclidean")
        values.update(defaults | values)

    def _fill_quantizer(self, values: dict[str, Any], *, fine_tuning: bool) -> None:
        if values["quantizer"] == "fsq":
            cosine = ["lookup"] if values["lookup"] == "cosine" else []
            _refuse(values, [*_VQ_KEYS, *cosine], "with FSQ, which has no learned codebook")
            return
        if self.decoder_only:
            _refuse(values, _VQ_KEYS, "with --decoder-only, which freezes the quantizer")
            return
        if values.setdefault("update", "ema") == "ema":
            _refuse(values, ["beta"], "with EMA updates, which replace the codebook loss")
            # Each code should average some 20 latents, and a large codebook sees them rarely.
            values.setdefault("ema_decay", max(0.95, 1 - 120 / values["codebook_size"]))
        else:
            _refuse(values, ["ema_decay"], "with update = loss")
            values.setdefault("beta", 1.0)
        if not fine_tuning:
            values.setdefault("start", "kmeans")
        values.update({"gradient": "straight-through", "revival": True, "gamma": 0.25} | values)


def _check_shape_continues(values: dict[str, Any], base: ModelConfig) -> None:
    for key, old in base.model_dump().items():
        new = values.get(key, old)
        deepens = key == "decoder_blocks" and all(map(operator.ge, new, old))
        if new != old and not deepens:
            raise UsageError(
                f"{key} = {new} differs from the --from model's {old}. Leave it out: "
                "fine-tuning keeps the model's shape, and can only add decoder_blocks."
            )


def _refuse(values: dict[str, Any], keys: Iterable[str], context: str) -> None:
    for key in keys:
        if key in values:
            raise UsageError(f"{key} = {values[key]} has no meaning {context}. Leave it out.")
