"""From a public checkpoint's keys and shapes to a VQGAN's config and weights."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError
from torch import Tensor

from vqtok.errors import UsageError, VqtokError, first_problem
from vqtok.models.config import Layer, VqganConfig
from vqtok.models.families import FAMILIES, TRANSFORMERS_PREFIX, Family, WeightSet, candidates
from vqtok.models.file import StoredModel
from vqtok.models.vqgan import unloaded

State = Mapping[str, Tensor]

FIRST_KEY = "encoder.conv_in.weight"
_LEFTOVERS = re.compile(
    r"(loss|model_ema|discriminator|perceptual\w*|lecam_ema)\.|colorize$"
    r"|quantize\.(codebook_used|embedding|power_vals)$"
)
# From each family's names to taming's, and on to ours. They apply in this order.
_RENAMES = [
    (r"^quant_conv", "encoder.quant_conv"),
    (r"^post_quant_conv", "decoder.post_quant_conv"),
    (r"^quantize\.embedding\.weight$", "quantizer.codebook"),
    (r"^(\w+)\.(conv_blocks|down_blocks|up_blocks|down|up)\.", r"\1.level."),
    (r"\.mid_block\.resnets\.1\.|\.mid\.block_2\.", ".mid.2."),
    (r"\.mid_block\.attentions\.0\.|\.mid\.attn_1\.", ".mid.1."),
    (r"\.mid_block\.resnets\.0\.|\.mid\.block_1\.", ".mid.0."),
    (r"\.mid_block\.", ".mid."),
    (r"\.(res|resnets)\.", ".block."),
    (r"\.attentions\.", ".attn."),
    (r"\.(downsamplers\.0\.conv|downsample\.conv)\.", ".down.0."),
    (r"\.downsample\.", ".centred down.0."),
    (r"\.(upsamplers\.0\.conv|upsample\.conv|upsample_conv)\.", ".up.0."),
    (r"\.upsample\.conv1\.", ".shuffle.0."),
    (r"\.adaptive\.(\d+)\.", r".level.\1.adaptive norm.0."),
    (r"\.(conv_)?norm_out\.", ".head.norm."),
    (r"\.conv_out\.", ".head.conv."),
    (r"\.(nin|conv)_shortcut\.", ".shortcut."),
    (r"\.(group_norm|spatial_norm)\.", ".norm."),
    (r"\.(to_q|query)\.", ".q."),
    (r"\.(to_k|key)\.", ".k."),
    (r"\.(to_v|value)\.", ".v."),
    (r"\.(to_out\.0|proj_attn|proj_out)\.", ".out."),
]
_LAYER = re.compile(
    r"(?P<side>encoder|decoder)\.(?P<part>post_quant_conv|conv_in|head|quant_conv|mid|level)"
    r"(?:\.(?P<number>\d+))?(?:\.(?P<kind>adaptive norm|block|attn|down|centred down|up|shuffle)"
    r"\.(?P<index>\d+))?\.(?P<rest>.+)"
)
_ORDER = {
    "encoder": ("conv_in", "level", "mid", "head", "quant_conv"),
    "decoder": ("post_quant_conv", "conv_in", "mid", "level", "head"),
}
# What else has an encoder and a decoder, by a pattern in its keys.
_OTHER_KINDS = {
    r"latent_tokens": "TiTok, a transformer with no grid",
    r"quantize\.quant_resi": "VAR's tokenizer, which has ten scales",
    r"time_(conv|res_stack)": "Emu3's tokenizer, which has 3-D convolutions",
    r"quantize\.proj\.": "a Gumbel VQGAN",
    r"patcher|wavelet": "a Cosmos tokenizer",
    r"^(model\.)?(down_blocks|diffusion_model|transformer_blocks)\.": "a diffusion model",
    r"lm_head|embed_tokens|tok_embeddings|\bwte\.": "a language model",
}


class Converted(NamedTuple):
    model: StoredModel
    family: str
    weights: WeightSet | None  # which were taken, if the file has both sets
    dropped: int  # tensors that are no part of the tokenizer


class _Place(NamedTuple):
    """Of a layer. It sorts as the layers run."""

    part: int
    number: int
    turn: float  # within its level
    kind: str


def convert(
    place: str,
    name: str,
    sets: Mapping[str, State],
    side_config: Mapping[str, Any],
    family_name: str | None,
    weight_set: WeightSet | None,
    **notes: Any,
) -> Converted:
    """`sets` has the file's `plain` tensors, and its `ema` ones if it keeps those apart."""
    plain = sets["plain"]
    prefix = _prefix(place, plain)
    own = {k[len(prefix) :]: v for k, v in plain.items() if k.startswith(prefix)}
    state = {key: values for key, values in own.items() if not _LEFTOVERS.match(key)}
    family_name = _family(place, state, prefix, family_name)
    family = FAMILIES[family_name]
    averaged = sets.get("ema") or {
        k: own[e] for k in state if (e := "model_ema." + k.replace(".", "")) in own
    }
    if weight_set == "ema" and not averaged:
        raise UsageError(f"{place}: has no EMA weights. Leave `weights` out.")
    taken = (weight_set or family.weights) if averaged else None
    if taken == "ema":
        if missing := state.keys() - averaged.keys():
            raise VqtokError(
                f"{place}: its EMA weights lack {min(missing)}. Pass `weights='plain'`."
            )
        state = {key: averaged[key] for key in state}
    config, renamed = _network(place, state, family, prefix, side_config)
    weights = _checked(place, family_name, config, renamed, state)
    notes = {"filter": family.filter} | {key: value for key, value in notes.items() if value}
    origin = {"family": family_name, "weights": taken}
    model = StoredModel.of(name, config, weights, training=origin, **notes)
    return Converted(model, family_name, taken, len(plain) - len(state))


def _prefix(place: str, state: State) -> str:
    """Under which a larger model keeps its tokenizer."""
    prefixes = [key.removesuffix(FIRST_KEY) for key in state if key.endswith(FIRST_KEY)]
    kind = next(
        (k for p, k in _OTHER_KINDS.items() if any(re.search(p, key) for key in state)), None
    )
    is_within = bool(prefixes and prefixes[0])
    if len(prefixes) > 1:
        raise VqtokError(
            f"{place}: holds several autoencoders, under {' and '.join(prefixes)} Save one alone."
        )
    if prefixes and (kind is None or (is_within and kind.startswith("a "))):
        return prefixes[0]
    start = ", ".join(dict.fromkeys(key.partition(".")[0] for key in state))
    raise _other_kind(place, kind or f"another network, whose keys start with {start:.80}")


def _other_kind(place: str, kind: str) -> VqtokError:
    return VqtokError(
        f"{place}: is not a VQGAN that vqtok knows; it seems to be {kind}. If it is a tokenizer, "
        "run its own code through vqtok.wrap."
    )


def _family(place: str, state: State, prefix: str, named: str | None) -> str:
    found = candidates(state, prefix)
    has_bits = any(FAMILIES[name].score.endswith("bits") for name in found)
    if not has_bits and "quantize.embedding.weight" not in state:
        raise _other_kind(place, "an autoencoder without a codebook, such as Stable Diffusion's")
    if not found:
        raise _other_kind(place, "an autoencoder of another family")
    if named is None and found != ["llamagen", "janus"] and len(found) > 1:
        raise UsageError(
            f"{place}: its keys fit several families, and the wrong one gives wrong tokens. "
            f"Pass {_choices(found)}."
        )
    if named not in (None, *found):
        raise UsageError(f"{place}: does not have the keys of {named}. Pass {_choices(found)}.")
    return named or found[0]


def _network(
    place: str, state: State, family: Family, prefix: str, side_config: Mapping[str, Any]
) -> tuple[VqganConfig, dict[str, str]]:
    """With the checkpoint's key for each of the network's."""
    renamed: dict[str, str] = {}
    sides = {side: defaultdict[_Place, dict[str, str]](dict) for side in _ORDER}
    for key in state:
        ours = key
        for pattern, replacement in _RENAMES:
            ours = re.sub(pattern, replacement, ours)
        if (found := _LAYER.fullmatch(ours)) and found["part"] in _ORDER[found["side"]]:
            sides[found["side"]][_place_of(found, family)][found["rest"]] = key
        else:
            renamed[ours] = key
    specs: dict[str, list[Layer]] = {}
    try:
        for side, by_place in sides.items():
            specs[side] = []
            for layer, keys in _layers(side, by_place, state, family):
                renamed |= {f"{side}.{len(specs[side])}.{rest}": key for rest, key in keys.items()}
                specs[side].append(layer)
        dim = specs["encoder"][-1].outputs
        has_bits = family.score.endswith("bits")
        # Unlike Janus's own code, transformers normalises the codes only when it decodes.
        is_ported = prefix.endswith(TRANSFORMERS_PREFIX)
        config = VqganConfig(
            architecture="vqgan",
            codebook_size=2**dim if has_bits else len(state["quantize.embedding.weight"]),
            score="euclidean" if is_ported else family.score,
            has_unit_codes=is_ported,
            pixel_range=family.pixel_range,
            groups=side_config.get("norm_num_groups", 32),
            has_spatial_norm=any(".conv_y." in key for key in state),
            encoder=tuple(specs["encoder"]),
            decoder=tuple(specs["decoder"]),
        )
    except ValidationError as error:
        raise _misfit(place, first_problem(error)) from None
    except (LookupError, ValueError) as error:
        raise _misfit(
            place, str(error) if isinstance(error, ValueError) else f"it lacks a {error}"
        ) from None
    if (activation := side_config.get("act_fn", "silu")) not in ("silu", "swish"):
        raise _other_kind(place, f"one with the activation {activation}")
    return config, renamed


def _place_of(found: re.Match[str], family: Family) -> _Place:
    number, kind, index = (
        int(found["number"] or 0),
        found["kind"] or found["part"],
        float(found["index"] or 0),
    )
    if (found["side"], found["part"]) == ("decoder", "level") and not family.numbers_from_coarse:
        number = -number
    offsets = {"adaptive norm": -1, "block": 0, "attn": 0.5}  # a level ends in its change of size
    index += offsets.get(kind, 1000) if found["kind"] else 0
    return _Place(_ORDER[found["side"]].index(found["part"]), number, index, kind)


def _layers(
    side: str, by_place: Mapping[_Place, dict[str, str]], state: State, family: Family
) -> list[tuple[Layer, dict[str, str]]]:
    layers: list[tuple[Layer, dict[str, str]]] = []
    places = sorted(by_place)
    for before, place in zip([None, *places], places, strict=False):
        keys, kind = by_place[place], place.kind
        if (
            kind in ("block", "attn")
            and place.turn >= 1
            and place._replace(turn=place.turn - 1) not in by_place
        ):
            raise ValueError(f"a layer before {min(keys.values())} is missing")
        if before and (before.kind, kind) == ("block", "block") and before.number != place.number:
            width = layers[-1][0].outputs
            layers.append((Layer("pool", width, width), {}))  # MaskGIT's
        kind = {"mid": "attn" if "q.weight" in keys else "block"}.get(kind, kind)
        main = {"block": "conv1.", "attn": "q.", "head": "conv.", "adaptive norm": "gamma."}.get(
            kind, ""
        )
        if (weight := keys.get(f"{main}weight")) is None:
            raise ValueError(f"a weight beside {min(keys.values())} is missing")
        outputs, inputs, *kernel = state[weight].shape
        has_bias = family.has_biases or not (
            kind == "block" or (side, kind) == ("encoder", "conv_in")
        )
        names = {
            "attn": "attention",
            "conv_in": "conv",
            "quant_conv": "conv",
            "post_quant_conv": "conv",
        }
        if kind == "block" and family is FAMILIES["maskgit"]:
            kind = "block without input"
        inputs, outputs = (
            (outputs if kind == "adaptive norm" else inputs),
            outputs // (4 if kind == "shuffle" else 1),
        )
        # The config checks these.
        fields: Any = (names.get(kind, kind), inputs, outputs, kernel[0] if kernel else 1, has_bias)
        layers.append((Layer(*fields), keys))
    return layers


def _checked(
    place: str, family: str, config: VqganConfig, renamed: dict[str, str], state: State
) -> dict[str, Any]:
    shapes = {name: values.shape for name, values in unloaded(config).named_parameters()}
    if unknown := [renamed[name] for name in renamed.keys() - shapes.keys()]:
        raise _misfit(place, f"{family} has no {min(unknown)}; {len(unknown)} such in all")
    weights = {}
    for name, shape in shapes.items():
        if name not in renamed:
            layer = ".".join(name.split(".")[:2]) + "."
            beside = next((key for ours, key in renamed.items() if ours.startswith(layer)), "")
            raise _misfit(place, f"{name.removeprefix(layer)} is missing beside {beside}")
        values = state[renamed[name]]
        # diffusers' attention has linear layers for 1×1 convolutions.
        if shape not in (values.shape, (*values.shape, 1, 1)) or not values.is_floating_point():
            raise _misfit(
                place, f"{renamed[name]} is {values.dtype} of shape {tuple(values.shape)}"
            )
        if not values.isfinite().all():
            raise VqtokError(f"{place}: {renamed[name]} is not finite. Use an earlier checkpoint.")
        weights[name] = (
            values.detach().to(torch.float32, copy=True).reshape(shape).contiguous().numpy()
        )
    return weights


def _misfit(place: str, cause: str) -> VqtokError:
    return VqtokError(
        f"{place}: its weights do not make a whole VQGAN ({cause}). Check the download, or run "
        "its own code through vqtok.wrap."
    )


def _choices(families: Iterable[str]) -> str:
    return " or ".join(f"`family={name!r}`" for name in families)
