"""Opening the output of an `encode` job, and settling which model goes with it."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from vqtok.errors import VqtokError
from vqtok.images.options import ReadOptions
from vqtok.jobs.targets import EncodeTarget
from vqtok.models.catalog import (
    DEFAULT_MODEL,
    ModelSpec,
    is_bundled,
    model_of,
    name_of,
    recorded_model,
)
from vqtok.models.file import ModelInfo, read_model_info
from vqtok.sources.kinds import is_container
from vqtok.sources.scan import Scan
from vqtok.tokenizer import Tokenizer, load
from vqtok.tokens.collection import MODEL_FILE, Collection, read_collection
from vqtok.tokens.file import TOKEN_SUFFIXES
from vqtok.tokens.folder import FolderOutput
from vqtok.tokens.info import Preprocessing
from vqtok.tokens.loose import LooseOutput
from vqtok.tokens.output import Output
from vqtok.tokens.pack_output import PackOutput


def tokenizer_for(
    model: ModelSpec | Tokenizer | None, folder: Path | None, device: str, *, force: bool
) -> Tokenizer:
    """An output that is being resumed decides which version a name means."""
    if isinstance(model, Tokenizer):
        return model
    if not (folder and (wanted := recorded_model(folder))):
        return load(model or DEFAULT_MODEL, device)
    # Token files that merely lie in the folder settle the version, but not the model.
    model = model or (None if read_collection(folder) else DEFAULT_MODEL)
    paths = model_of(folder, wanted, [model] if model else [], folder)
    if not force:  # of a run's decoders, the one that it began with
        paths.sort(key=lambda path: name_of(read_model_info(path)) != wanted)
    return load(paths[0], device)


def open_output(
    scan: Scan, target: EncodeTarget, tokenizer: Tokenizer, options: ReadOptions, *, force: bool
) -> Output:
    if target.folder is None:
        inputs = [*scan.paths, tokenizer.path]
        protected = [path for path in inputs if path and path.suffix.lower() in TOKEN_SUFFIXES]
        samples = list(scan)
        if len(samples) == 1 and samples[0].problem:
            raise VqtokError(samples[0].problem)
        return LooseOutput(
            samples, target.file, target.suffix, protected, bare=target.bare, force=force
        )
    info, folder = tokenizer.info, target.folder
    wanted = Collection(
        layout=target.layout,
        model=name_of(info),
        stride=tokenizer.stride,
        codebook_size=tokenizer.codebook_size,
        preprocessing=Preprocessing.of(options),
        inputs=_hash_of_places(scan.paths),
    )
    found = read_collection(folder)
    if target.layout != "pack":
        return FolderOutput(folder, wanted, found, force=force)
    model_bytes = None if is_bundled(info) else tokenizer.to_bytes
    store = PackOutput(folder, wanted, found, target.shard_size, model_bytes, force=force)
    if found and not force and _has_other_decoder(folder, found, info):
        raise VqtokError(
            f"{folder}: has another decoder than {info.name}'s, for the same tokens. "
            "Leave -m out to keep it, or pass --force to replace it."
        )
    store.check_inputs(scan.again())
    return store


def _has_other_decoder(pack: Path, index: Collection, info: ModelInfo) -> bool:
    if (pack / MODEL_FILE).exists():
        return read_model_info(pack / MODEL_FILE).weights_sha256 != info.weights_sha256
    return index.model != name_of(info)


def _hash_of_places(paths: Sequence[Path]) -> str:
    """Files count as their folder, so that photos/*.jpg stays the same input as it grows."""
    places = set()
    for path in paths:
        try:
            places.add(path if is_container(path) else path.parent)
        except VqtokError:  # it is named when it is read
            places.add(path)
    names = sorted({os.fsencode(place.resolve()) for place in places})
    return hashlib.sha256(b"\0".join(names)).hexdigest()
