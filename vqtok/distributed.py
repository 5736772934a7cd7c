"""Joining the other processes that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from vqtok.nn.ranks import is_distributed

# Ranks of a bulk job may finish hours apart. torchrun ends the rest if one of them dies.
_PATIENCE = timedelta(days=7)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Does nothing in a single process, or where the caller has made a group already."""
    if is_distributed() or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()
