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
from vqtok.files.records import CodebookSize, Stride
from vqtok.images.options import Filter
from vqtok.models.config import Blocks, Kinds, LatentDim, Levels, ModelConfig, Widths

Count = Annotated[StrictInt, Field(ge=1, le=10**12)]
Side = Annotated[StrictInt, Field(ge=1, le=4096)]
Amount = Annotated[float, Field(gt=0, le=1e9, strict=True)]
Weight = Annotated[float, Field(ge=0, le=1e9, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1, strict=True)]

Fraction = Annotated[float, Field(ge=0, le=1, strict=True)]
Scales = Annotated[tuple[Fraction, ...], Field(min_length=1, max_length=8)]

# Widths, blocks and kinds.
_ENCODERS = {
    4: ((16, 64), (0, 4), ("plain", "gated")),
    8: ((48, 96), (0, 2), ("plain", "gated")),
    16: ((32, 64, 128), (0, 0, 2), ("plain", "gated", "gated")),
}
_DECODERS = {
    4: ((16, 64), (0, 4), ("plain", "gated")),
    8: ((48, 96), (1, 3), ("plain", "gated")),
    16: ((32, 64, 128), (0, 1, 3), ("plain", "gated", "gated")),
}
_STAGE_KEYS = ("widths", "blocks", "kinds")
_VQ_KEYS = ("gradient", "update", "start", "revival", "beta", "gamma", "ema_decay")
# What a trained quantizer is stored as.
_STORED_QUANTIZERS = {"vq": "vq", "simvq": "vq", "fsq": "fsq", "lfq": "fsq"}
_DEFAULT_MINUTES = 5.0
_DEFAULT_LEARNING_RATES = {"soap": 5e-3, "adamw": 1e-3}
_PERCEPTUAL_WEIGHTS = {4: 0.16, 8: 0.28, 16: 0.4}
_REALISM_ONLY = {
    "faithful_weight": 3.0,
    "adversarial_shares": (0.4, 0.3, 0.3),
    "critic_learning_rate": 4e-4,
}
_REALISM_DEFAULTS = {
    "learning_rate": 1.8e-3,
    "momentum": 0.7,
    "weight_decay": 0.03,
    "colour_weight": 2.0,
    "ms_ssim_weight": 0.02,
}
_DIAL_BLOCK_DEFAULTS = {
    "learning_rate": 1e-3,
    "momentum": 0.9,
    "average": 0.99,
    "sharp_share": 0.9,
    "faithful_weight": 1.0,
    "adversarial_shares": (0.1, 0.1, 0.1),
}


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
    encoder_kinds: Kinds | None = None
    decoder_kinds: Kinds | None = None
    has_dial: StrictBool | None = None
    realism: Fraction | None = None

    quantizer: Literal["vq", "fsq", "lfq", "simvq"] | None = None
    levels: Levels | None = None
    lookup: Literal["euclidean", "cosine"] | None = None
    gradient: Literal["straight-through", "rotation", "unscaled-rotation"] | None = None
    update: Literal["ema", "loss"] | None = None
    start: Literal["kmeans", "uniform"] | None = None
    revival: StrictBool | None = None
    beta: Amount | None = None
    gamma: Weight | None = None
    ema_decay: Share | None = None
    entropy_weight: Weight | None = None

    decoder_only: StrictBool = False
    objective: Literal["distortion", "realism"] = "distortion"
    dial_blocks: Annotated[StrictInt, Field(ge=0, le=8)] | None = None
    sharp_share: Share | None = None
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
            values = base.model_dump(exclude_none=True, exclude={"has_dial"}) | values
        elif self.decoder_only:
            raise UsageError("--decoder-only needs a trained encoder. Add --from MODEL.")
        self._fill_shape(values)
        self._fill_objective(values, base)
        self._fill_quantizer(values, fine_tuning=base is not None)
        if self.steps is None:
            values.setdefault("minutes", _DEFAULT_MINUTES)
        rate = _DEFAULT_LEARNING_RATES[self.optimizer]
        values.setdefault("learning_rate", rate / 10 if base else rate)
        if values.get("crop_size", 0) % values["stride"]:
            raise UsageError(f"crop_size must be a multiple of the stride, {values['stride']}.")
        if self.filter != "lanczos" and self.size is None:
            raise UsageError("--filter needs a size. Add --size 256.")
        recipe = self.of(values)
        recipe.architecture()
        return recipe

    def architecture(self) -> ModelConfig:
        shape = self.model_dump(include=set(ModelConfig.model_fields), exclude_none=True)
        shape["quantizer"] = _STORED_QUANTIZERS[self.quantizer or "vq"]
        try:
            return ModelConfig(**shape)
        except ValidationError as error:
            raise UsageError(f"recipe: {first_problem(error)}.") from None

    @staticmethod
    def _fill_shape(values: dict[str, Any]) -> None:
        stride, defaults = values.setdefault("stride", 8), dict[str, Any]()
        for side, networks in (("encoder", _ENCODERS), ("decoder", _DECODERS)):
            shape = dict(zip((f"{side}_{k}" for k in _STAGE_KEYS), networks[stride], strict=True))
            if values.keys() & shape.keys():  # a recipe's own shape is plain unless it says more
                del shape[f"{side}_kinds"]
            defaults |= shape
        kind = values.setdefault("quantizer", "fsq" if "levels" in values else "vq")
        if kind == "lfq":
            bits = values.get("codebook_size", 4096).bit_length() - 1
            if set(values.setdefault("levels", (2,) * bits)) != {2} or (
                values.get("codebook_size", 0) not in (0, 2 ** len(values["levels"]))
            ):
                raise UsageError("LFQ has two levels, so its codebook_size is a power of two.")
        if _STORED_QUANTIZERS[kind] == "fsq":
            levels = values.setdefault("levels", (7, 5, 5, 5, 5))
            defaults |= {"codebook_size": math.prod(levels), "latent_dim": len(levels)}
        else:
            defaults |= {"codebook_size": 4096, "latent_dim": 8}
        values.setdefault("lookup", "euclidean")
        values.update(defaults | values)

    def _fill_objective(self, values: dict[str, Any], base: ModelConfig | None) -> None:
        is_realism = self.objective == "realism"
        has_dial = is_realism or bool(base and base.has_dial)
        if values.setdefault("has_dial", has_dial) != has_dial:
            raise UsageError("has_dial follows from the objective and --from. Leave it out.")
        if is_realism:
            defaults: dict[str, Any] = _REALISM_ONLY | _REALISM_DEFAULTS | {"sharp_share": 0.7}
            defaults["perceptual_weight"] = _PERCEPTUAL_WEIGHTS[values["stride"]]
            is_sharpening = self.decoder_only and bool(base and not base.has_dial)
            if added := values.setdefault("dial_blocks", 2 * is_sharpening):
                if not self.decoder_only:
                    raise UsageError("dial_blocks are trained alone. Add --decoder-only.")
                values["decoder_blocks"] = tuple(n + added for n in values["decoder_blocks"])
                defaults |= _DIAL_BLOCK_DEFAULTS
            values.update({k: v for k, v in defaults.items() if k not in self.given()})
            if values.get("crop_size", 32) < 32:
                raise UsageError("The realism objective needs a crop_size of at least 32.")
            return
        _refuse(
            values,
            [*_REALISM_ONLY, "perceptual_weight", "dial_blocks"],
            'without objective = "realism"',
        )
        if has_dial:
            values.setdefault("sharp_share", 0.25)
        else:
            _refuse(values, ["sharp_share", "realism"], "for a model without the realism dial")

    def _fill_quantizer(self, values: dict[str, Any], *, fine_tuning: bool) -> None:
        kind, gamma = values["quantizer"], 1.2 if self.objective == "realism" else 0.25
        if kind != "lfq" or self.decoder_only:
            _refuse(values, ["entropy_weight"], "unless LFQ is being trained")
        if kind != "vq":
            own = {"lfq": ["gamma", "entropy_weight"], "simvq": ["gradient", "beta", "gamma"]}.get(
                kind, []
            )
            own = [] if self.decoder_only else own
            cosine = ["lookup"] if values["lookup"] == "cosine" else []
            foreign = [key for key in (*_VQ_KEYS, *cosine) if key not in own]
            _refuse(values, foreign, f"with quantizer = {kind}")
            defaults = {"gradient": "straight-through", "beta": 1.0, "gamma": gamma}
            defaults |= {"gamma": 0.002, "entropy_weight": 0.002} if kind == "lfq" else {}
            values.update({key: defaults[key] for key in own} | values)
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
        values.update({"gradient": "straight-through", "revival": True, "gamma": gamma} | values)


def _check_shape_continues(values: dict[str, Any], base: ModelConfig) -> None:
    kinds = {f"{s}_kinds": tuple(k for *_, k in base.stages(s)) for s in ("encoder", "decoder")}
    for key, old in (base.model_dump(exclude={"has_dial"}) | kinds).items():
        new = values.get(key, old)
        if key == "quantizer":
            new = _STORED_QUANTIZERS[new]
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
