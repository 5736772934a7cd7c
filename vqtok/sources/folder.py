"""Folders on disk: loose pictures with their captions, class folders, and containers."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from vqtok.errors import UsageError, VqtokError, reading
from vqtok.files.npy import locate_array
from vqtok.images.read import check_image_array
from vqtok.images.write import is_named_as_ours, read_stamp
from vqtok.sources import fields, metadata, names
from vqtok.sources.array import is_meant_as_pictures
from vqtok.sources.inputs import Folder, walk
from vqtok.sources.kinds import CONTAINER_SUFFIXES, prepare, source_of
from vqtok.sources.labels import Position
from vqtok.sources.metadata import TABLE_NAMES, DamagedTable, MetadataTable
from vqtok.sources.sample import (
    Content,
    Context,
    FieldFile,
    NoPictures,
    Pixels,
    Sample,
    Span,
    failure,
    stem_of,
    suffix_of,
)

_PREPARE_EVERY = 256


class _Above(NamedTuple):
    """What a folder takes from those above it."""

    position: Position
    table: MetadataTable | None = None
    table_prefix: str = ""


def samples(root: Path, context: Context, output: Path | None) -> Iterator[Sample]:
    """What the job writes into `output` is not counted, if that lies within `root`."""
    # A folder of nothing but decoded pictures is given in order to read them.
    skip_ours = _holds_pictures(root, count_ours=False)
    outputs = (os.path.realpath(output) + os.sep,) if output else ()
    above = {context.prefix: _Above(context.position)}
    with ExitStack() as tables:
        for folder in walk(root, context.prefix):
            if folder.problem:
                yield failure(folder.problem)
            here = above.pop(folder.prefix)
            is_output = (os.path.realpath(folder.path) + os.sep).startswith(outputs)
            files = _Files(folder, context, is_output)
            if files.table:
                try:
                    table = open_table(os.path.join(folder.path, files.table), context)
                    tables.callback(table.close)
                    here = _Above(here.position, table, folder.prefix)
                except NoPictures as error:
                    yield failure(error)
            position = here.position
            if folder.prefix == context.prefix and position.label and files.pictures:
                position = position._replace(settled=True)  # one of the inputs cats/ and dogs/
            # Annotations, or an output, must not change what the folders beside them mean.
            siblings = [
                name
                for name in folder.folders
                if _holds_pictures(Path(folder.path, name), count_ours=not skip_ours)
            ]
            yield from files.samples(
                here._replace(position=position.of_pictures(siblings)), skip_ours
            )
            for name in folder.folders:
                inside = position.inside(name, siblings, bool(files.pictures))
                above[f"{folder.prefix}{name}/"] = here._replace(position=inside)


def contained(
    path: str, following: str, context: Context, *, is_beside_pictures: bool
) -> Iterator[Sample]:
    """The samples of a container, and then what went wrong with it. `following` is next."""
    inside = context._replace(position=context.position.of_container(os.path.basename(path)))
    account = context.account
    rows, found = account.passed_over["row without a picture"], False
    try:
        source = source_of(path)
        assert source
        for number, sample in enumerate(source(path, inside)):
            if number % _PREPARE_EVERY == 0:  # the workers may only just have started
                prepare(following, context)
            found = True
            yield sample
        if not found and rows == account.passed_over["row without a picture"]:
            raise NoPictures(f"{path}: holds no pictures. Leave it out.")
        if not found:
            yield failure(f"{path}: none of its rows has a picture. Download them again.")
    except NoPictures as error:
        if is_beside_pictures:
            account.passed_over[names.kind_of(path)] += 1
        else:
            yield failure(error)
    except (UsageError, DamagedTable):
        raise
    except VqtokError as error:
        yield failure(error)


def loose_sample(
    path: str,
    name: str,
    texts: dict[str, str],
    position: Position,
    shares_stem: bool,
    may_be_ours: bool = False,
) -> Sample:
    """`texts` has the file of each field."""
    content: Content = Span(path)
    problem = names.why_unsupported(path)
    if suffix_of(path) == ".npy":
        try:
            content = Pixels(path, array := locate_array(path))
            check_image_array(path, array.shape, array.dtype)
        except VqtokError as error:
            problem = str(error)
    return Sample(
        name,
        path,
        content,
        field_files=tuple(FieldFile(key, text, Span(text)) for key, text in texts.items()),
        label=None if texts and fields.has_label_file(texts) else position.label,
        split=position.split,
        shares_stem=shares_stem,
        may_be_ours=may_be_ours,
        problem=problem,
    )


class _Files:
    """One folder's files, sorted by what they are."""

    def __init__(self, folder: Folder, context: Context, is_output: bool) -> None:
        self.folder, self.context = folder, context
        self.pictures: list[str] = []
        self.containers: list[str] = []
        self.texts: list[str] = []
        self.problems: list[str] = []
        self.table: str | None = None
        self._is_output, self._start = is_output, os.path.join(folder.path, "")
        self._text_suffixes = fields.text_suffixes(context.selection, is_shard=False)
        for file in folder.files:
            if kind := self._sort(file):
                context.account.passed_over[kind] += 1
        if folder.others:
            context.account.passed_over["device or looping link"] += folder.others
        if folder.hidden and not is_output:
            hidden = sum(_count_files(self._path(name)) for name in folder.hidden)
            context.account.passed_over["hidden"] += hidden

    def samples(self, above: _Above, skip_ours: bool) -> Iterator[Sample]:
        context, prefix, position = self.context, self.folder.prefix, above.position
        if context.selection.image_field:
            self._choose(above)
        pairs = fields.pair_by_stem(self.pictures, self.texts)
        clashes = names.shared_stems(self.pictures)
        containers = dict(zip_longest(self.containers, self.containers[1:], fillvalue=""))
        kinds = {suffix_of(file) for file in containers}
        used: set[str] = set()
        for file in sorted([*self.pictures, *self.containers]):
            path = self._path(file)
            if file in containers:
                # It keeps its extension as a folder name, so it cannot clash with a real folder.
                inside = context._replace(prefix=f"{prefix}{file}/", position=position)
                is_beside = bool(self.pictures or self.folder.folders or len(kinds) > 1)
                following = self._path(containers[file])
                yield from contained(path, following, inside, is_beside_pictures=is_beside)
            elif context.claimed and hash(os.path.abspath(path)) in context.claimed:
                context.account.passed_over["picture read through its table"] += 1
            else:
                texts = pairs.get(file, {})
                used.update(texts.values())
                paths = {key: self._path(text) for key, text in texts.items()}
                clash = bool(clashes) and stem_of(file).casefold() in clashes
                sample = loose_sample(path, prefix + file, paths, position, clash, skip_ours)
                relative = sample.name.removeprefix(above.table_prefix)
                yield above.table.describe(sample, relative) if above.table else sample
        context.account.field_files += len(used)
        context.account.passed_over.update(names.kind_of(t) for t in self.texts if t not in used)
        yield from map(failure, self.problems)

    def _choose(self, above: _Above) -> None:
        def is_chosen(file: str) -> bool:
            relative = (self.folder.prefix + file).removeprefix(above.table_prefix)
            return metadata.is_chosen(relative, above.table, self.context.selection)

        others = [names.kind_of(file) for file in self.pictures if not is_chosen(file)]
        self.context.account.passed_over.update(others)
        self.pictures = list(filter(is_chosen, self.pictures))

    def _sort(self, file: str) -> str | None:
        """Put a file where it belongs, or return the kind that it is passed over as."""
        suffix, selection = suffix_of(file), self.context.selection
        if suffix in names.PICTURE_SUFFIXES:
            self.pictures.append(file)
        elif suffix in self._text_suffixes and not (self._is_output and file.startswith("vqtok-")):
            self.texts.append(file)
        elif file.lower() in TABLE_NAMES:
            if not selection.reads_tables:
                return suffix
            if self.table:
                raise VqtokError(
                    f"{self._path(file)}: is a second table beside {self.table}. Keep only one."
                )
            self.table = file
        elif suffix == ".npy":
            return self._sort_array(file)
        elif file.lower().endswith(CONTAINER_SUFFIXES):
            self.containers.append(file)
        elif self._is_output and (suffix == ".safetensors" or file.startswith("vqtok-")):
            return None
        elif not _starts_like_a_picture(self._path(file)):
            return names.kind_of(file)
        elif suffix:
            self.problems.append(
                f"{self._path(file)}: is a picture, but not by its extension, so it was not read. "
                "Rename it, or move it away."
            )
        else:
            self.pictures.append(file)
        return None

    def _sort_array(self, file: str) -> str | None:
        try:
            place = locate_array(self._path(file))
        except VqtokError:
            self.pictures.append(file)  # so that it is named
            return None
        if not is_meant_as_pictures(place):
            return None if self._is_output else ".npy"
        (self.containers if len(place.shape) == 4 else self.pictures).append(file)
        return None

    def _path(self, file: str) -> str:
        return self._start + file


def open_table(path: str, context: Context) -> MetadataTable:
    with reading(path), open(path, "rb") as file:
        return MetadataTable(file, path, context)


def _holds_pictures(root: Path, *, count_ours: bool) -> bool:
    """Or containers, at any depth. The first one settles it."""
    for folder in walk(root):
        for file in folder.files:
            path = os.path.join(folder.path, file)
            if suffix_of(file) in names.PICTURE_SUFFIXES:
                if count_ours or not (read_stamp(path) or is_named_as_ours(path)):
                    return True
            elif file.lower().endswith((*names.TAR_SUFFIXES, ".zip", ".parquet")):
                return True
            elif suffix_of(file) == ".npy":
                with suppress(VqtokError):
                    if is_meant_as_pictures(locate_array(path)):
                        return True
            elif not suffix_of(file) and _starts_like_a_picture(path):
                return True
    return False


def _starts_like_a_picture(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return names.starts_like_a_picture(file.read(names.SIGNATURE_BYTES))
    return False


def _count_files(path: str) -> int:
    is_folder = os.path.isdir(path) and not os.path.islink(path)
    return sum(len(files) for _, _, files in os.walk(path)) if is_folder else 1
