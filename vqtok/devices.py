"""Choosing the device to work on, and counting the cores that we may use."""

import os
from itertools import chain
from typing import TYPE_CHECKING

from vqtok.distributed import is_launched
from vqtok.errors import UsageError, VqtokError

if TYPE_CHECKING:
    import torch


def parse_device(name: str) -> tuple[str, int | None]:
    """Its kind, and its index if it has one."""
    kind, _, number = name.lower().partition(":")
    if kind not in ("auto", "cpu", "cuda", "mps") or (number and not number.isdecimal()):
        raise UsageError(f"`device={name!r}`: unknown device. Use auto, cpu, cuda, cuda:N or mps.")
    return kind, int(number) if number else None


def resolve_device(name: "str | torch.device") -> "torch.device":
    """`cuda` is torch's current GPU, or under torchrun each rank's own."""
    import torch  # not at the top, so that a mistyped name is refused at once

    kind, index = parse_device(str(name))
    if kind in ("auto", "cpu"):
        return torch.device("cpu")
    count = torch.cuda.device_count() if kind == "cuda" else int(torch.backends.mps.is_available())
    if index is None:
        index = 0  # a launcher may show each rank only its own
        if kind == "cuda" and count > 1:
            has_rank = is_launched() and "LOCAL_RANK" in os.environ
            index = int(os.environ["LOCAL_RANK"]) if has_rank else torch.cuda.current_device()
    if index >= count:
        raise VqtokError(
            f"`device={name!r}`: not available; this torch sees {count} such devices. "
            "Use `device='cpu'`."
        )
    return torch.device(kind, index)


def usable_cores() -> int:
    """This process's share of the cores that its affinity and container quota allow."""
    from loky import cpu_count

    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if is_launched() else 1
    return max(1, cpu_count() // ranks)


def device_of(module: "torch.nn.Module") -> "torch.device":
    """The CPU for one without tensors."""
    import torch

    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))
