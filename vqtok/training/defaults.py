"""A recipe's defaults that depend on its other settings, and senseless combinations."""

import math
import operator
from collections.abc import Collection, Iterable
from typing import Any

from vqtok.errors import UsageError
from vqtok.models.config import ModelConfig

Settings = dict[str, Any]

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
_TWIN_DEFAULTS = {
    "learning_rate": 1e-3,
    "momentum": 0.9,
    "average": 0.99,
    "sharp_share": 1.0,
    "adversarial_shares": (0.03, 0.03, 0.03),
}
_DIAL_KEYS = {"has_dial", "has_twin"}
_OTHER_QUANTIZERS: dict[str, Settings] = {
    "fsq": {},
    "custom": {},
    "lfq": {"gamma": 0.002, "entropy_weight": 0.002},
    "simvq": {"gradient": "straight-through", "beta": 1.0, "gamma": 0.25},
}


def filled(values: Settings, given: Collection[str], base: ModelConfig | None) -> Settings:
    """`given` are the keys that the user chose, and `base` is the model being fine-tuned."""
    if base:
        _check_shape_continues(values, base)
        _refuse(values, ["start"], "when `start_from` supplies the codebook")
        values = base.model_dump(exclude_none=True, exclude=_DIAL_KEYS) | values
    elif values["decoder_only"]:
        raise UsageError(
            "`decoder_only` needs a trained encoder. Name its model with `start_from`."
        )
    _fill_shape(values)
    _fill_objective(values, given, base)
    _fill_quantizer(values, fine_tuning=base is not None)
    if "steps" not in values:
        values.setdefault("minutes", _DEFAULT_MINUTES)
    rate = _DEFAULT_LEARNING_RATES[values["optimizer"]]
    values.setdefault("learning_rate", rate / 10 if base else rate)
    if values.get("crop_size", 0) % values["stride"]:
        raise UsageError(f"crop_size must be a multiple of the stride, {values['stride']}.")
    if values["filter"] != "lanczos" and "size" not in values:
        raise UsageError("`filter` needs a size. Add `size=256`.")
    return values


def stored_quantizer(kind: str, levels: tuple[int, ...] | None) -> str:
    """What a trained quantizer is stored as."""
    return "fsq" if kind in ("fsq", "lfq") or (kind == "custom" and levels) else "vq"


def _fill_shape(values: Settings) -> None:
    stride, defaults = values.setdefault("stride", 8), Settings()
    for side, networks in (("encoder", _ENCODERS), ("decoder", _DECODERS)):
        shape = dict(zip((f"{side}_{k}" for k in _STAGE_KEYS), networks[stride], strict=True))
        if values.keys() & shape.keys():  # a recipe's own shape is plain unless it says more
            del shape[f"{side}_kinds"]
        defaults |= shape
    kind = values.setdefault("quantizer", "fsq" if "levels" in values else "vq")
    if kind == "lfq":
        bits = values.get("codebook_size", 4096).bit_length() - 1
        values.setdefault("levels", (2,) * bits)
        if set(values["levels"]) != {2} or (
            values.get("codebook_size", 0) not in (0, 2 ** len(values["levels"]))
        ):
            raise UsageError("LFQ has two levels, so its codebook_size is a power of two.")
    if stored_quantizer(kind, values.get("levels")) == "fsq":
        levels = values.setdefault("levels", (7, 5, 5, 5, 5))
        defaults |= {"codebook_size": math.prod(levels), "latent_dim": len(levels)}
    else:
        defaults |= {"codebook_size": 4096, "latent_dim": 8}
    values.setdefault("lookup", "euclidean")
    values.update(defaults | values)


def _fill_objective(values: Settings, given: Collection[str], base: ModelConfig | None) -> None:
    is_realism = values["objective"] == "realism"
    has_dial = is_realism or bool(base and base.has_dial)
    if values.setdefault("has_dial", has_dial) != has_dial:
        raise UsageError("has_dial follows from the objective and `start_from`. Leave it out.")
    # In a short run, shared weights learn no difference between the dial's ends from a gradient
    # as noisy as LPIPS's. So a frozen encoder's first dial gets weights of its own.
    is_new = is_realism and base is not None and not base.has_dial
    has_twin = values["decoder_only"] if is_new else bool(base and base.has_twin)
    if values.setdefault("has_twin", has_twin) != has_twin and not is_new:
        raise UsageError(
            "has_twin is a choice only when a `start_from` model gets its dial. Leave it out."
        )
    if is_realism:
        defaults: Settings = _REALISM_ONLY | _REALISM_DEFAULTS | {"sharp_share": 0.7}
        defaults["perceptual_weight"] = _PERCEPTUAL_WEIGHTS[values["stride"]]
        if values["has_twin"] and values["decoder_only"]:
            defaults |= _TWIN_DEFAULTS
        values.update({k: v for k, v in defaults.items() if k not in given})
        if values.get("crop_size", 32) < 32:
            raise UsageError("The realism objective needs a crop_size of at least 32.")
        return
    _refuse(values, [*_REALISM_ONLY, "perceptual_weight"], 'without objective = "realism"')
    if has_dial:
        values.setdefault("sharp_share", 0.25)
    else:
        _refuse(values, ["sharp_share", "realism"], "for a model without the realism dial")


def _fill_quantizer(values: Settings, *, fine_tuning: bool) -> None:
    kind, gamma = values["quantizer"], 1.2 if values["objective"] == "realism" else 0.25
    if kind != "lfq" or values["decoder_only"]:
        _refuse(values, ["entropy_weight"], "unless LFQ is being trained")
    if kind == "custom" and values["decoder_only"]:
        raise UsageError("`decoder_only` freezes the model's quantizer. Leave yours out.")
    if kind != "vq":
        own = {} if values["decoder_only"] else _OTHER_QUANTIZERS[kind]
        cosine = ["lookup"] if values["lookup"] == "cosine" and kind != "custom" else []
        foreign = [key for key in (*_VQ_KEYS, *cosine) if key not in own]
        _refuse(values, foreign, f"with quantizer = {kind}")
        values.update(own | values)
        return
    if values["decoder_only"]:
        _refuse(values, _VQ_KEYS, "with `decoder_only=True`, which freezes the quantizer")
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


def _check_shape_continues(values: Settings, base: ModelConfig) -> None:
    kinds = {f"{s}_kinds": tuple(k for *_, k in base.stages(s)) for s in ("encoder", "decoder")}
    for key, old in (base.model_dump(exclude=_DIAL_KEYS) | kinds).items():
        new = values.get(key, old)
        if key == "quantizer":
            new = stored_quantizer(new, values.get("levels"))
        deepens = key == "decoder_blocks" and all(map(operator.ge, new, old))
        if new != old and not deepens:
            raise UsageError(
                f"{key} = {new} differs from the `start_from` model's {old}. Leave it out: "
                "fine-tuning keeps the model's shape, and can only add decoder_blocks."
            )


def _refuse(values: Settings, keys: Iterable[str], context: str) -> None:
    for key in keys:
        if key in values:
            raise UsageError(f"{key} = {values[key]} has no meaning {context}. Leave it out.")
