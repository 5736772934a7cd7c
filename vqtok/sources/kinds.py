"""The kinds of container. A new one is a module with `samples`, and a line here."""

from collections.abc import Callable, Iterator
from pathlib import Path

from vqtok.errors import VqtokError
from vqtok.files.npy import locate_array
from vqtok.sources import array, names, parquet, tar
from vqtok.sources import zip as zip_files
from vqtok.sources.sample import Context, NoPictures, Sample, suffix_of

Source = Callable[[str, Context], Iterator[Sample]]

INPUT_KINDS = "image files, uint8 .npy arrays, tars, zips, parquet files, or folders of them"


def _unsupported_archive(path: str, context: Context) -> Iterator[Sample]:
    raise VqtokError(f"{path}: this kind of archive is not read. Unpack it, or use tar or zip.")


def _unsupported_table(path: str, context: Context) -> Iterator[Sample]:
    raise NoPictures(f"{path}: this kind of file is not read. Save it as parquet, a tar or .npy.")


_SOURCES: dict[tuple[str, ...], Source] = {
    names.TAR_SUFFIXES: tar.samples,
    (".zip",): zip_files.samples,
    (".parquet",): parquet.samples,
    names.UNSUPPORTED_ARCHIVES: _unsupported_archive,
    names.UNSUPPORTED_TABLES: _unsupported_table,
}
CONTAINER_SUFFIXES = tuple(suffix for suffixes in _SOURCES for suffix in suffixes)


def source_of(path: str) -> Source | None:
    """None for a file that is at most one picture."""
    if suffix_of(path) == ".npy":
        return array.samples if len(locate_array(path).shape) == 4 else None
    return next((s for suffixes, s in _SOURCES.items() if path.lower().endswith(suffixes)), None)


def is_container(path: Path) -> bool:
    """Whether this input stands for any number of pictures, rather than for one."""
    return path.is_dir() or source_of(str(path)) is not None


def prepare(path: str, context: Context) -> None:
    """Say that this container is next."""
    if suffix_of(path) == ".tar":
        context.listings.request(path, tar.plain_listing)
