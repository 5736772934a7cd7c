"""Opening the output of an `encode` job, and settling which model goes with it."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vqtok.errors import UsageError, VqtokError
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
from vqtok.sources.annotation import Annotation, caption_in
from vqtok.sources.folders import is_container
from vqtok.sources.recorded import record_of, with_recorded
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Selection
from vqtok.tokenizer import Tokenizer, load
from vqtok.tokens.collection import MODEL_FILE, Collection, read_collection
from vqtok.tokens.file import TOKEN_SUFFIXES
from vqtok.tokens.folder import FolderOutput, described_files
from vqtok.tokens.info import Preprocessing, TokenInfo
from vqtok.tokens.loose import LooseOutput
from vqtok.tokens.output import Output
from vqtok.tokens.pack import Pack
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


def selection_for(given: Selection, target: EncodeTarget, *, dry_run: bool) -> Selection:
    """An output's own options fill in for those that were not given."""
    if target.folder is None:
        pictures = Selection(image_field=given.image_field, min_size=given.min_size)
        if given != pictures and not dry_run:
            raise UsageError(
                "Captions, labels and fields are stored only in a folder or a pack. Name one, as "
                "in -o tokens/, or leave those options out."
            )
        return given if dry_run else replace(given, reads="pictures")
    if not (found := read_collection(target.folder)):
        return given
    if found.selection is not None:
        return with_recorded(given, found.selection, target.folder)
    fields = set(found.fields)
    if found.layout != "pack":
        fields = {field for _, info in described_files(target.folder) for field in info.texts}
    elif not found.inputs:  # version 1 did not list its fields
        with suppress(VqtokError):
            fields = {field for sample in Pack(target.folder) for field in sample.info.texts}
    inherited = (field.removeprefix("original.") for field in fields - {"txt"})
    return replace(given, inherited=tuple(sorted(inherited)))


def kept_meaning(new: Annotation, old: TokenInfo, selection: Selection) -> Annotation:
    """An output from before options were recorded keeps whatever no option now states."""
    texts, label, split = new
    if not (caption_in(texts) or selection.caption_field) and (caption := caption_in(old.texts)):
        texts = texts | {"txt": caption}
    if selection.layout is None:
        label = old.label if label is None and not selection.label_field else label
        split = split if selection.split_field else old.split or split
    return Annotation(texts, label, split)


def open_output(
    scan: Scan, target: EncodeTarget, tokenizer: Tokenizer, options: ReadOptions, *, force: bool
) -> Output:
    if target.folder is None:
        inputs = [*scan.paths, tokenizer.path]
        protected = [path for path in inputs if path and path.suffix.lower() in TOKEN_SUFFIXES]
        samples = list(scan.again())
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
        selection=record_of(scan, folder),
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
    store.check_inputs(scan.again(pictures=False))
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
