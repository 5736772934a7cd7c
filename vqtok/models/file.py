"""Model files: weights, config and validation figures in one safetensors file."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from vqtok.errors import UsageError, VqtokError, damaged
from vqtok.models.config import ModelConfig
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

Weights = dict[str, np.ndarray]
Precision = Literal["auto", "fp32", "bf16"]


class ModelInfo(Record):
    KIND: ClassVar[str] = "model"
    VERSION: ClassVar[int] = 2

    name: str
    config: ModelConfig
    fingerprint: str
    weights_sha256: str
    realism: Annotated[float, Field(ge=0, le=1)] = 0.0  # the default, for a model with a dial
    validation: dict[str, int | float | None] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)

    def realism_for(self, asked: float | None) -> float:
        if asked is None:
            return self.realism
        check_realism(asked)
        if asked and not self.config.has_dial:
            raise UsageError(
                f"{self.name}: has no realism dial, so it decodes only at 0. Leave --realism out."
            )
        return float(asked)


def check_realism(realism: float | None) -> None:
    if realism is not None and not 0 <= realism <= 1:
        raise UsageError(f"--realism {realism}: out of range. Use 0 (faithful) to 1 (sharp).")


@dataclass(frozen=True)
class StoredModel:
    info: ModelInfo
    weights: Weights

    @classmethod
    def of(cls, name: str, config: ModelConfig, weights: Weights, **notes: Any) -> "StoredModel":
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


def edited_name(info: ModelInfo) -> str:
    return info.name.removesuffix("-edited") + "-edited"


def weights_of(tensors: dict[str, Any]) -> Weights:
    """Copies of torch's tensors."""
    return {name: values.detach().cpu().numpy().copy(order="C") for name, values in tensors.items()}


def fingerprint(config: ModelConfig, weights: Weights) -> str:
    """SHA-256 over what gives tokens their meaning. The decoder is no part of it."""
    settings = config.model_dump(include=_FINGERPRINT_SETTINGS)
    stages = config.stages("encoder")
    if any(kind != "plain" and blocks for _, blocks, kind in stages):
        settings["encoder_kinds"] = [kind for _, _, kind in stages]
    prefix = json.dumps(settings, sort_keys=True, separators=(",", ":")).encode()
    return _hash_weights(prefix, {n: v for n, v in weights.items() if not n.startswith("decoder.")})


def read_model_info(path: Path) -> ModelInfo:
    with open_safetensors(path) as (_, metadata):
        if metadata is None:
            raise VqtokError(
                f"{path}: not a vqtok model (it has no vqtok metadata). "
                "Give -m a bundled name, or what `vqtok train` wrote."
            )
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
        weights = {name: file.get_tensor(name).astype(np.float32) for name in names}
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
