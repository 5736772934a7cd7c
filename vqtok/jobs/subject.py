"""Telling what `stats` was given: images, tokens or a training run. Never by a guess."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from vqtok.errors import UsageError, VqtokError
from vqtok.images.arrays import has_channels, is_meant_as_pictures, is_surely_pictures
from vqtok.sources.names import CONTAINER_SUFFIXES, PICTURE_SUFFIXES
from vqtok.stats.log import LOG_FILE
from vqtok.stats.measurement import Subject
from vqtok.storage.inputs import walk
from vqtok.storage.locations import Location
from vqtok.storage.names import suffix_of
from vqtok.storage.npy import locate_array
from vqtok.storage.remote import Url
from vqtok.tokens.collection import PACK_INDEX
from vqtok.tokens.file import TOKEN_SUFFIXES
from vqtok.tokens.parquet import export_files


def subject_of(paths: Sequence[Location]) -> Subject:
    subjects = {_subject(path): path for path in paths}
    if len(subjects) > 1:
        listed = " and ".join(f"{path} ({subject})" for subject, path in subjects.items())
        raise UsageError(f"{listed}: cannot be pooled with the other inputs. Run stats on each.")
    return next(iter(subjects), "model")


def _subject(path: Location) -> Subject:
    with suppress(VqtokError):  # an unreadable parquet file is named when it is read
        if export_files(path):
            return "tokens"
    if isinstance(path, Url):
        return "tokens" if path.is_dir() and (path / PACK_INDEX).exists() else "images"
    if not path.is_dir():
        suffix = path.suffix.lower()
        if suffix == ".npy":
            return _array_subject(path)
        return "tokens" if suffix == ".safetensors" else "images"
    if (path / LOG_FILE).exists():
        return "run"
    if (path / PACK_INDEX).exists():
        return "tokens"
    arrays, has_tokens = [], False
    for folder in walk(path):
        for file in folder.files:
            if suffix_of(file) in PICTURE_SUFFIXES or file.lower().endswith(CONTAINER_SUFFIXES):
                return "images"  # token files beside their images leave it a folder of images
            has_tokens |= suffix_of(file) in TOKEN_SUFFIXES
            if suffix_of(file) == ".npy":
                arrays.append(os.path.join(folder.path, file))
    for array in arrays:
        try:
            if is_meant_as_pictures(locate_array(array)) and _array_subject(array) == "images":
                return "images"
        except UsageError:
            raise
        except VqtokError:
            continue  # it is named when the folder is read
    return "tokens" if has_tokens else "images"


def _array_subject(path: str | Path) -> Subject:
    array = locate_array(path)
    if is_surely_pictures(array):
        return "images"
    if has_channels(array) or (array.dtype == np.uint8 and len(array.shape) > 1):
        raise UsageError(
            f"{path}: a {array.dtype} array of shape {array.shape} could be images or tokens. "
            "Say which: `kind='images'` or `kind='tokens'`."
        )
    return "tokens"
