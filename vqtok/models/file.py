"""Model files: weights, config and validation figures in one safetensors file."""

import hashlib
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

import numpy as np
from pydantic import Field, field_validator

from vqtok.errors import UsageError, VqtokError, damaged
from vqtok.images.options import Filter, ReadOptions
from vqtok.models.config import AnyConfig, ModelConfig, VqganConfig
from vqtok.storage.records import Record, open_safetensors, safetensors_bytes

# Fixed for good: stored tokens name their model by a hash over these. A later setting joins them
# only where it differs from what earlier models had.
_FINGERPRINT_SETTINGS = {
    "codebook_size",
    "encoder_blocks",
    "encoder_widths",
    "latent_dim",
    "levels",
    "lookup",
    "quantizer",
    "stride",
}
_VQGAN_FINGERPRINT_SETTINGS = {"codebook_size", "encoder", "groups", "pixel_range", "score"}

Weights = dict[str, np.ndarray]
Precision = Literal["auto", "fp32", "bf16"]


class ModelInfo(Record):
    KIND: ClassVar[str] = "model"
    VERSION: ClassVar[int] = 2

    name: str
    config: AnyConfig
    fingerprint: str
    weights_sha256: str
    realism: Annotated[float, Field(ge=0, le=1)] = 0.0  # the default, for a model with a dial
    filter: Filter | None = None  # what its users resize with
    validation: dict[str, int | float | None] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)

    @field_validator("config", mode="before")
    @classmethod
    def _of_its_architecture(cls, config: Any) -> Any:
        """So that a fault is reported against that one alone."""
        if isinstance(config, AnyConfig):
            return config
        is_imported = isinstance(config, dict) and config.get("architecture") == "vqgan"
        return (VqganConfig if is_imported else ModelConfig).model_validate(config)

    @property
    def is_native(self) -> bool:
        """Only vqtok's own architecture can be tiled, trained and exported."""
        return isinstance(self.config, ModelConfig)

    def realism_for(self, asked: float | None) -> float:
        if asked is None:
            return self.realism
        check_realism(asked)
        if asked and not self.config.has_dial:
            raise UsageError(
                f"{self.name}: has no realism dial, so it decodes only at 0. Leave `realism` out."
            )
        return float(asked)


def options_for(
    models: Sequence[ModelInfo], options: ReadOptions, filter: Filter | None
) -> ReadOptions:
    """Unless a filter was asked for, the models' own, if they agree on one."""
    usual = {model.filter for model in models}
    filter = filter or (usual.pop() if options.size and len(usual) == 1 else None)
    is_whole = not all(model.is_native for model in models)
    return replace(options, filter=filter or "lanczos", is_whole=is_whole)


def check_precision(precision: Precision) -> None:
    if precision not in get_args(Precision):
        raise UsageError(f"`precision={precision!r}`: unknown. Use auto, fp32 or bf16.")


def check_realism(realism: float | None) -> None:
    if realism is not None and not 0 <= realism <= 1:
        raise UsageError(f"`realism={realism!r}`: out of range. Use 0 (faithful) to 1 (sharp).")


@dataclass(frozen=True)
class StoredModel:
    info: ModelInfo
    weights: Weights

    @classmethod
    def of(cls, name: str, config: AnyConfig, weights: Weights, **notes: Any) -> "StoredModel":
        info = ModelInfo(
            name=name,
            config=config,
            fingerprint=fingerprint(config, weights),
            weights_sha256=_hash_weights(b"", weights),
            **notes,
        )
        return cls(info, weights)

    def to_bytes(self) -> bytes:
        tensors = {name: _smallest_exact(values) for name, values in self.weights.items()}
        return safetensors_bytes(tensors, self.info)


def edited_info(earlier: ModelInfo, tensors: dict[str, Any]) -> ModelInfo:
    """For a model whose weights have been changed to these."""
    name = earlier.name.removesuffix("-edited") + "-edited"
    defaults: dict[str, Any] = {"realism": earlier.realism, "filter": earlier.filter}
    return StoredModel.of(name, earlier.config, weights_of(tensors), **defaults).info


def weights_of(tensors: dict[str, Any]) -> Weights:
    """Copies of torch's tensors."""
    return {name: values.detach().cpu().numpy().copy(order="C") for name, values in tensors.items()}


def fingerprint(config: AnyConfig, weights: Weights) -> str:
    """SHA-256 over what gives tokens their meaning. The decoder is no part of it."""
    if isinstance(config, ModelConfig):
        settings = config.model_dump(include=_FINGERPRINT_SETTINGS)
        stages = config.stages("encoder")
        if any(kind != "plain" and blocks for _, blocks, kind in stages):
            settings["encoder_kinds"] = [kind for _, _, kind in stages]
    else:
        settings = config.model_dump(include=_VQGAN_FINGERPRINT_SETTINGS)
    prefix = json.dumps(settings, sort_keys=True, separators=(",", ":")).encode()
    return _hash_weights(prefix, {n: v for n, v in weights.items() if not n.startswith("decoder.")})


def needs_import(source: object) -> VqtokError:
    return VqtokError(
        f"{source}: not a vqtok model. If it is another program's checkpoint, convert it first: "
        f"vqtok import {shlex.quote(str(source))} -o imported.safetensors"
    )


def read_model_info(path: Path) -> ModelInfo:
    with open_safetensors(path) as (_, metadata):
        if metadata is None:
            raise needs_import(path)
        info = ModelInfo.from_json(metadata, path)
    if info.realism and not info.config.has_dial:
        raise damaged(path, "it has a default realism, but no dial")
    return info


def read_model(path: Path) -> StoredModel:
    info = read_model_info(path)
    with open_safetensors(path) as (file, _):
        names = file.keys()
        if any(file.get_slice(name).get_dtype() not in ("F16", "F32") for name in names):
            raise damaged(path, "its weights are not fp16 or fp32")
        weights = {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}
    if info.weights_sha256 != _hash_weights(b"", weights):
        raise damaged(path, "its weights do not match their checksum")
    if info.fingerprint != fingerprint(info.config, weights):
        raise damaged(path, "its encoder does not match its fingerprint")
    return StoredModel(info, weights)


def _hash_weights(prefix: bytes, weights: Weights) -> str:
    digest = hashlib.sha256(prefix)
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(weights[name], "<f4").data)
    return digest.hexdigest()


def _smallest_exact(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        half = values.astype(np.float16)
    return half if np.array_equal(half, values) else values
