"""What the benchmarks share."""

import os
import platform
from pathlib import Path

import numpy as np
import torch

import vqtok
from vqtok.images.read import IMAGE_SUFFIXES

ROOT = Path(__file__).parent.parent


def photos(folder=None):
    """The images of a folder as arrays; with none, the example photo at 768x512."""
    if folder is None:
        return [np.array(vqtok.read_image(ROOT / "examples" / "coffee.jpg").resize((768, 512)))]
    paths = sorted(p for p in Path(folder).iterdir() if p.suffix.lower() in IMAGE_SUFFIXES)
    return [np.array(vqtok.read_image(path)) for path in paths]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def machine():
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}\n"
    )
