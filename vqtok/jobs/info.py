"""What a pack, an export, a token folder, a token file or a model is, from its own records."""

from collections import Counter
from pathlib import Path
from typing import Any

from vqtok.errors import VqtokError
from vqtok.jobs.encode.plan import PackFolder
from vqtok.jobs.tally import Tally
from vqtok.models.catalog import find_model, info_of
from vqtok.sources.annotation import Annotation
from vqtok.stats.log import LOG_FILE
from vqtok.storage.locations import Location, PathLike, located
from vqtok.storage.records import kind_of_file
from vqtok.storage.remote import Url
from vqtok.tokens.captions import caption_in
from vqtok.tokens.collection import MODEL_FILE, Collection
from vqtok.tokens.file import TOKEN_SUFFIXES, read_sidecar, read_token_file
from vqtok.tokens.folder import described_files
from vqtok.tokens.info import TokenInfo
from vqtok.tokens.pack import Pack
from vqtok.tokens.parquet import ExportFile, ExportRecord, export_files, missing_files, read_export
from vqtok.tokens.shard import SHARD_FILE


def info(source: PathLike) -> dict[str, Any]:
    """What `vqtok info --json` prints. It loads no model."""
    path = located(source)
    record = Collection.read(path) if path.is_dir() else None
    if record and record.layout == "pack":
        return _pack(path)
    if files := export_files(path):
        return _export(list(map(read_export, files)), is_folder=path.is_dir())
    if isinstance(path, Url):
        pass  # a model file
    elif path.is_dir():
        if record or not any((path / name).exists() for name in (MODEL_FILE, LOG_FILE)):
            return _folder(path, record)
    elif path.suffix.lower() in TOKEN_SUFFIXES and kind_of_file(path) != "model":
        return _token_file(path)
    elif path.is_file() and path.suffix.lower() != ".safetensors":
        raise VqtokError(
            f"{path}: is not a pack, tokens or a model. For a data set, encode with `dry_run=True`."
        )
    model = info_of(file := find_model(source))
    return {
        "kind": "model",
        "model": model.name,
        "fingerprint": model.fingerprint,
        "stride": model.config.stride,
        "codebook_size": model.config.codebook_size,
        "filter": model.filter,
        "realism": model.realism if model.config.has_dial else None,
        "bytes": file.stat().st_size if isinstance(file, Path) else None,
        "validation": model.validation,
    }


def _pack(path: Location) -> dict[str, Any]:
    folder = PackFolder(path)
    index = folder.index
    assert index
    facts = {"kind": "pack", **_made_with(index), "finished": index.finished}
    if index.finished:
        listed = {entry.file for entry in index.shards}
        sizes = {
            name: stat.size for name, stat in folder.files.items() if SHARD_FILE.fullmatch(name)
        }
        facts |= {
            "images": len(Pack(path)),
            "shards": len(index.shards),
            "bytes": sum(sizes[file] for file in listed),
            "unlisted_bytes": sum(sizes[file] for file in sizes.keys() - listed) or None,
            "classes": list(index.classes),
            "splits": {split: len(Pack(path, split)) for split in index.split_names},
            "splits_hashed": index.has_hashed_splits,
            "fields": list(index.fields),
        }
    if (pending := folder.pending()) or not index.finished:
        tally = Tally.of(manifest.tally for manifest in pending)
        facts["done_so_far"] = {
            "images": tally.images,
            "failed": len(tally.failed),
            "percent_of_bytes": min(
                100, round(100 * sum(m.share for m in pending if not m.try_again))
            ),
        }
    return facts | _options(index)


def _export(files: list[ExportFile], *, is_folder: bool) -> dict[str, Any]:
    first = files[0]
    missing = list(missing_files([file.path for file in files])) if is_folder else []
    for other in (file for file in files if file.record.model != first.record.model):
        raise VqtokError(
            f"{other.path}: has another model than {first.path}. Give each export its own folder."
        )
    splits = Counter(split for file in files for split in file.splits())
    return {
        "kind": "export",
        **_made_with(first.record),
        "images": splits.total(),
        "rows": sum(file.rows for file in files),
        "files": len(files),
        "missing_files": len(missing) or None,
        "classes": first.classes,
        "splits": {split: count for split, count in splits.items() if split},
        "fields": first.fields,
    }


def _folder(path: Path, record: Collection | None) -> dict[str, Any]:
    first: Collection | TokenInfo | None = record
    tally = Tally()
    for _, found in described_files(path):
        first = first or found
        tally.add_meaning(Annotation(found.texts, found.label, found.split))
    if first is None:
        raise VqtokError(
            f"{path}: holds no tokens or model. For a data set, encode with `dry_run=True`."
        )
    splits = {split: count for split, count in tally.splits.items() if split}
    facts = {"kind": "token folder", **_made_with(first), "images": tally.images}
    facts |= {
        "classes": tally.numbered_classes(),
        "splits": splits,
        "fields": sorted(tally.stored),
    }
    return facts | (_options(record) if record else {})


def _token_file(path: Path) -> dict[str, Any]:
    array, found = read_token_file(path, None)
    facts = {"shape": list(array.shape), "dtype": str(array.dtype)}
    if not (found := found or read_sidecar(path)):
        return {
            "kind": "bare tokens",
            **facts,
            "lowest": int(array.min()),
            "highest": int(array.max()),
        }
    return {
        "kind": "token file",
        **_made_with(found),
        **facts,
        "width": found.width,
        "height": found.height,
        "name": found.source.name,
        "caption": caption_in(found.texts),
        "label": found.label,
        "split": found.split,
        "fields": sorted(found.texts),
    }


def _made_with(record: Collection | TokenInfo | ExportRecord) -> dict[str, Any]:
    return {
        "model": record.model.name,
        "fingerprint": record.model.fingerprint,
        "stride": record.stride,
        "codebook_size": record.codebook_size,
        "preprocessing": record.preprocessing.model_dump(exclude_defaults=True),
    }


def _options(record: Collection) -> dict[str, Any]:
    options = {key: value for key, value in (record.selection or {}).items() if key != "reads"}
    inferred = options.pop("inferred", [])
    return {"layout": options.pop("layout", inferred), "options": options}
