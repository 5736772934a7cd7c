"""Choosing the device to work on, and counting the cores that we may use."""

import os
from typing import TYPE_CHECKING

from vqtok.distributed import is_launched
from vqtok.errors import UsageError, VqtokError

if TYPE_CHECKING:
    import torch


def parse_device(name: str) -> tuple[str, int]:
    """Its kind and index. Under torchrun each rank takes its own GPU."""
    kind, _, number = name.lower().partition(":")
    if kind not in ("auto", "cpu", "cuda", "mps") or (number and not number.isdecimal()):
        raise UsageError(f"--device {name}: unknown device. Use auto, cpu, cuda, cuda:N or mps.")
    local_rank = os.environ.get("LOCAL_RANK", "0") if is_launched() else "0"
    return kind, int(number or local_rank)


def resolve_device(name: "str | torch.device" = "auto") -> "torch.device":
    """`auto` is CUDA if there is any, else the CPU."""
    import torch  # not at the top, so that a mistyped name is refused at once

    kind, index = parse_device(str(name))
    if kind == "auto":
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if kind == "cuda" else int(torch.backends.mps.is_available())
    if index >= count:
        raise VqtokError(
            f"--device {name}: not available; this torch sees {count} such devices. "
            "Use --device cpu."
        )
    return torch.device(kind, index)


def usable_cores() -> int:
    """This process's share of the cores that its affinity and container quota allow."""
    from loky import cpu_count

    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if is_launched() else 1
    return max(1, cpu_count() // ranks)
