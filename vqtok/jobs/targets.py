"""What -o means: a file, a folder, or beside each input. Decided without loading torch."""

import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from vqtok.errors import UsageError, VqtokError
from vqtok.images.opening import IMAGE_SUFFIXES
from vqtok.images.options import ReadOptions
from vqtok.images.write import check_picture_format
from vqtok.sources.folders import is_container
from vqtok.storage.locations import Location, PathLike, on_disk, settled
from vqtok.storage.remote import Url
from vqtok.tokens.collection import Layout
from vqtok.tokens.file import TOKEN_SUFFIXES, check_token_suffix
from vqtok.tokens.parquet import is_parquet


class EncodeTarget(NamedTuple):
    """With neither a file nor a folder, tokens go beside each image."""

    file: Path | None
    folder: Location | None
    suffix: str
    bare: bool
    layout: Layout


def encode_target(
    paths: Sequence[Location],
    output: PathLike | None,
    format: str | None,
    options: ReadOptions,
    shard_size: int | None,
    *,
    bare: bool,
    pack: bool,
    dry_run: bool = False,
) -> EncodeTarget:
    if pack and (bare or format):
        raise UsageError("`pack` has a format of its own. Leave out `bare` and `format`.")
    if not pack and (shard_size is not None or options.views > 1):
        raise UsageError("`shard_size`, `flip` and `crops` are for packs. Add `pack=True`.")
    if shard_size is not None and shard_size < 1:
        raise UsageError("`shard_size` must be at least 1.")
    if pack and output and isinstance(url := settled(output), Url):
        return EncodeTarget(None, url, "", bare, "pack")
    needs_folder = pack or any(map(is_container, paths))
    if output is None and not dry_run and (urls := [p for p in paths if isinstance(p, Url)]):
        raise UsageError(f"{urls[0]}: its tokens cannot go beside it. Name a place with `output`.")
    if output is None and needs_folder and not dry_run:
        raise UsageError(
            f"{paths[0]}: its tokens need a folder. Name one, as in `output='tokens/'`."
        )
    file, folder = _split_output(output, TOKEN_SUFFIXES, many=needs_folder or len(paths) > 1)
    suffix = _chosen_suffix(file, format, "npy")
    check_token_suffix(file or Path(f"`format` {suffix}"))
    layout = "pack" if pack else f"bare {suffix[1:]}" if bare else suffix[1:]
    return EncodeTarget(file, folder, suffix, bare, cast(Layout, layout))


class DecodeTarget(NamedTuple):
    """With neither a file nor a folder, pictures go beside their tokens."""

    file: Path | None
    folder: Path | None
    suffix: str


def decode_target(
    paths: Sequence[Location],
    output: PathLike | None,
    format: str | None,
    *,
    batch: bool,
    sheet: bool,
) -> DecodeTarget:
    """`batch` says that an input holds several grids."""
    if sheet:
        if output is None and (len(paths) > 1 or paths[0].is_dir()):
            raise UsageError(
                f"{paths[0]}: the sheet needs a name. Give one, as in `output='sheet.png'`."
            )
        picture = on_disk(output or on_disk(paths[0]).with_suffix(f".decoded.{format or 'png'}"))
        check_picture_format(picture)
        return DecodeTarget(picture, None, _chosen_suffix(picture, format, "png"))
    folders = [path for path in paths if path.is_dir() or is_parquet(path)]
    if output is None and folders:
        raise UsageError(
            f"{folders[0]}: its pictures need a folder. Name one, as in `output='out/'`."
        )
    many = batch or bool(folders) or len(paths) > 1
    file, folder = _split_output(output, IMAGE_SUFFIXES, many=many)
    suffix = _chosen_suffix(file, format, "png")
    if file is None or suffix:  # a name with no extension may yet turn out to be a batch's folder
        check_picture_format(file or Path(f"`format` {suffix}"))
    return DecodeTarget(file, folder, suffix)


def _split_output(
    output: PathLike | None, file_suffixes: Container[str], *, many: bool
) -> tuple[Path | None, Path | None]:
    """(file, folder). One result goes to a file, unless -o is a folder or ends in a slash."""
    if output is None:
        return None, None
    path = on_disk(output)
    if str(output).endswith(("/", os.sep)) or os.path.isdir(path):
        is_folder = True
    elif many and path.suffix.lower() in file_suffixes:
        raise UsageError(f"{path}: names one file, but there are many to write. Name a folder.")
    else:
        is_folder = many
    if is_folder and os.path.isfile(path):
        raise VqtokError(
            f"{path}: is a file, but the output needs a folder. Choose another `output`."
        )
    return (None, path) if is_folder else (path, None)


def _chosen_suffix(file: Path | None, format: str | None, default: str) -> str:
    suffix = "." + (format or default).lower().lstrip(".")
    if file and format and file.suffix.lower() not in (suffix, ""):
        raise UsageError(
            f"{file}: its extension contradicts `format={format!r}`. Drop one of them."
        )
    return file.suffix.lower() if file else suffix
