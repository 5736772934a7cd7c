"""Telling what `stats` was given: images, tokens or a training run. Never by a guess."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from vqtok.errors import UsageError, VqtokError
from vqtok.files.npy import open_array
from vqtok.sources.scan import find_images
from vqtok.stats.log import LOG_FILE

Subject = Literal["images", "tokens", "run", "model"]


def subject_of(paths: Sequence[Path]) -> Subject:
    subjects = {_subject(path): path for path in paths}
    if len(subjects) > 1 or ("run" in subjects and len(paths) > 1):
        listed = " and ".join(f"{path} ({subject})" for subject, path in subjects.items())
        raise UsageError(f"{listed}: cannot be pooled with the other inputs. Run stats on each.")
    return next(iter(subjects), "model")


def _subject(path: Path) -> Subject:
    if not path.is_dir():
        suffix = path.suffix.lower()
        if suffix == ".npy":
            return _array_subject(path)
        return "tokens" if suffix == ".safetensors" else "images"
    if (path / LOG_FILE).exists():
        return "run"
    arrays: dict[str, None] = {}
    for source in find_images([path]):
        if not source.path.lower().endswith(".npy"):
            return "images"  # token files beside their images leave it a folder of images
        arrays[source.path] = None
    for array in arrays:
        try:
            if _array_subject(Path(array)) == "images":
                return "images"
        except UsageError:
            raise
        except VqtokError:
            continue  # it is named when the folder is read
    return "tokens"


def _array_subject(path: Path) -> Subject:
    array = open_array(path)
    has_channels = array.ndim == 3 and array.shape[2] in (1, 3, 4)
    if array.ndim >= 4 or (has_channels and (array.dtype == np.uint8 or array.dtype.kind == "f")):
        return "images"
    if has_channels or (array.dtype == np.uint8 and array.ndim > 1):
        raise UsageError(
            f"{path}: a {array.dtype} array of shape {array.shape} could be images or tokens. "
            "Say which: --as images or --as tokens."
        )
    return "tokens"
