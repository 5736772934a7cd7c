"""What a pack, a token folder, a token file or a model is, from its own records."""

from collections import Counter
from pathlib import Path
from typing import Any

from vqtok.errors import VqtokError
from vqtok.models.catalog import ModelSpec, find_model
from vqtok.models.file import read_model_info
from vqtok.sources.annotation import caption_in
from vqtok.sources.labels import SPLITS, number_classes
from vqtok.storage.records import kind_of_file
from vqtok.tokens.collection import MODEL_FILE, Collection, read_collection
from vqtok.tokens.file import TOKEN_SUFFIXES, read_sidecar, read_token_file
from vqtok.tokens.folder import described_files
from vqtok.tokens.info import TokenInfo
from vqtok.tokens.pack import Pack


def info(source: ModelSpec) -> dict[str, Any]:
    """What `vqtok info --json` prints. It loads no model."""
    path = Path(source)
    if path.is_dir():
        record = read_collection(path)
        if record and record.layout == "pack":
            return _pack(path, record)
        if record or not (path / MODEL_FILE).exists():
            return _folder(path, record)
    elif path.suffix.lower() in TOKEN_SUFFIXES and kind_of_file(path) != "model":
        return _token_file(path)
    elif path.is_file() and path.suffix.lower() != ".safetensors":
        raise VqtokError(
            f"{path}: is not a pack, tokens or a model. For a data set, run encode --dry-run."
        )
    model = read_model_info(file := find_model(source))
    return {
        "kind": "model",
        "model": model.name,
        "fingerprint": model.fingerprint,
        "stride": model.config.stride,
        "codebook_size": model.config.codebook_size,
        "realism": model.realism if model.config.has_dial else None,
        "bytes": file.stat().st_size,
        "validation": model.validation,
    }


def _pack(path: Path, index: Collection) -> dict[str, Any]:
    facts = {"kind": "pack", **_made_with(index), "finished": index.finished}
    if index.finished:
        pack = Pack(path)
        facts |= {
            "images": len(pack),
            "shards": len(index.shards),
            "bytes": sum((path / entry.file).stat().st_size for entry in index.shards),
            "classes": list(index.classes),
            "splits": {split: len(pack.positions(split)) for split in index.splits or SPLITS},
            "splits_hashed": not index.splits,
            "fields": list(index.fields),
        }
    return facts | _options(index)


def _folder(path: Path, record: Collection | None) -> dict[str, Any]:
    first: Collection | TokenInfo | None = record
    fields, labels = set[str](), Counter[tuple[Any, str | None]]()
    for _, found in described_files(path):
        first = first or found
        fields.update(found.texts)
        labels[found.label, found.split] += 1
    if first is None:
        raise VqtokError(f"{path}: holds no tokens or model. For a data set, run encode --dry-run.")
    splits = Counter(split for _, split in labels.elements() if split)
    facts = {"kind": "token folder", **_made_with(first), "images": labels.total()}
    facts |= {
        "classes": number_classes([], labels),
        "splits": dict(splits),
        "fields": sorted(fields),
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


def _made_with(record: Collection | TokenInfo) -> dict[str, Any]:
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
