"""What a file's name says that it is."""

import re
from collections import Counter
from collections.abc import Iterable

from vqtok.images.opening import IMAGE_SUFFIXES
from vqtok.storage.names import stem_of, suffix_of

# Pictures that a user would expect to be read, so they fail by name instead of being passed over.
UNSUPPORTED_PICTURES = frozenset(
    {".jxl", ".exr", ".hdr", ".tga", ".psd", ".svg", ".dcm", ".dds", ".pcx", ".jxr", ".pfm"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
)
PICTURE_SUFFIXES = IMAGE_SUFFIXES | UNSUPPORTED_PICTURES
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
UNSUPPORTED_ARCHIVES = (".7z", ".rar", ".tar.zst", ".tzst", ".tar.lz4", ".tar.lz")
UNSUPPORTED_TABLES = (".h5", ".hdf5", ".mdb", ".tfrecord", ".tfrecords", ".mds")
ROW_SUFFIXES = (".parquet", ".arrow")
ARCHIVE_SUFFIXES = (*TAR_SUFFIXES, ".zip", ".npz")
CONTAINER_SUFFIXES = (*ARCHIVE_SUFFIXES, *ROW_SUFFIXES, *UNSUPPORTED_ARCHIVES, *UNSUPPORTED_TABLES)
TABLE_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
INPUT_KINDS = "image files, uint8 arrays, tars, zips, parquet files, or folders of them"
_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(avif|heic)", re.DOTALL
)


def container_suffix(name: str) -> str:
    """As it is spelled, or empty. A .npy file counts, since it may be a stack of pictures."""
    lower = name.lower()
    return next((name[-len(s) :] for s in (*CONTAINER_SUFFIXES, ".npy") if lower.endswith(s)), "")


def is_table(name: str) -> bool:
    return name.rpartition("/")[2].lower() in TABLE_NAMES


def starts_like_a_picture(data: bytes) -> bool:
    return _SIGNATURES.match(data) is not None


def why_unsupported(place: str) -> str:
    """Empty for a picture whose kind is read."""
    if (suffix := suffix_of(place)) not in UNSUPPORTED_PICTURES:
        return ""
    return f"{place}: {suffix} is not a supported format. Export it as JPEG, PNG, WebP or TIFF."


def shared_stems(names: Iterable[str]) -> set[str]:
    """Stems whose outputs could clash: those of a.png and a.jpg, and that of a.png.jpg."""
    counts = Counter(stem_of(name).casefold() for name in names)
    suffixes = IMAGE_SUFFIXES | {".npy"}
    return {stem for stem, count in counts.items() if count > 1 or suffix_of(stem) in suffixes}
