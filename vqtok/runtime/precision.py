"""Full fp32 where tokens are decided, whatever the host program has switched on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from vqtok.overrides import Change, SettingsOverride

_backends: Any = torch.backends
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_onednn() -> bool:
    """torch's builds for Apple silicon have none."""
    return bool(_backends.mkldnn.is_available() and _backends.mkldnn.enabled)


def has_fast_bf16(device: torch.device) -> bool:
    """Whether it is a CPU with bf16 units that torch uses. On others bf16 is slower than fp32."""
    return device.type == "cpu" and has_onednn() and _has_bf16_units()


@cache
def _has_bf16_units() -> bool:
    has_units = torch.cpu.get_capabilities().get("avx512_bf16")
    return bool(has_units and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _require_fp32(change: Change, backend: Any, operations: list[Any]) -> None:
    """From the top down, so that only settings with a value of their own are written.

    torch reports an inherited value as if it were set, and writing that back would pin it.
    """
    for owner in (_backends, backend, *operations):
        if any(operation.fp32_precision not in ("ieee", "none") for operation in operations):
            change(owner, "fp32_precision", "ieee")


override_settings = SettingsOverride()


def _arrange(device: torch.device, change: Change) -> None:
    _require_fp32(change, _backends.mkldnn, [_backends.mkldnn.conv, _backends.mkldnn.matmul])
    if device.type == "cuda":
        _require_fp32(change, _backends.cudnn, [_backends.cudnn.conv, _backends.cuda.matmul])
        change(_backends.cudnn, "benchmark", False)  # it may pick other kernels on each run


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32 or bf16 shortcuts. On a CPU, torch's defaults need no change."""
    with override_settings(partial(_arrange, device)), without_autocast(device):
        yield


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
