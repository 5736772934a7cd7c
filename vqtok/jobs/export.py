"""A pack as parquet, or a model as ONNX."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vqtok.errors import UsageError, require_extra
from vqtok.models.catalog import ModelSpec
from vqtok.models.file import check_realism
from vqtok.storage.inputs import input_paths
from vqtok.storage.locations import Location, PathLike, check_new, settled, staged, write
from vqtok.storage.lock import owning
from vqtok.tokens.captions import caption_in
from vqtok.tokens.pack import Packs

_GROUP_TOKENS = 1 << 22
_GROUP_ROWS = 1 << 14


@dataclass(frozen=True)
class ExportResult:
    files: list[Location]
    model: str
    replaced: int
    rows: int | None = None  # of a parquet file
    realism: float | None = None  # built into an ONNX decoder


def export(
    source: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    split: str | None = None,
    realism: float | None = None,
    force: bool = False,
) -> ExportResult:
    """What `vqtok export` does: packs to a .parquet file, or a model to a folder of ONNX files."""
    path = settled(output)
    if path.suffix.lower() == ".parquet":
        if realism is not None:
            raise UsageError("`realism` is for a decoder, not for tokens. Leave it out.")
        return _export_packs(Packs(input_paths(source), split, in_order=True), path, force=force)
    models = [source] if isinstance(source, str) or not isinstance(source, Sequence) else source
    names_folder = str(output).endswith(("/", "\\")) or path.is_dir() or not path.suffix
    if split or not names_folder or len(models) != 1:
        raise UsageError(
            f"{path}: packs are exported to a .parquet file, and one model to a folder such as "
            "onnx/ (with no `split`). Name one of those."
        )
    check_realism(realism)
    return _export_model(models[0], path, realism, force=force)


def _export_model(
    model: ModelSpec, folder: Location, realism: float | None, *, force: bool
) -> ExportResult:
    require_extra("onnx", "export to ONNX", "onnx", "onnxscript")
    from vqtok.models.onnx import onnx_files  # a pack's export needs no torch
    from vqtok.tokenizer import load

    tokenizer = load(model, "cpu")
    realism = tokenizer.realism_for(realism)
    files = [folder / "encoder.onnx", folder / "decoder.onnx"]
    with owning(folder):
        replaced = sum(check_new(file, force=force) for file in files)
        exported = onnx_files(tokenizer.native_network("export to ONNX"), tokenizer.info, realism)
        for file, data in zip(files, exported, strict=True):
            write(file, data)
    return ExportResult(files, tokenizer.name, replaced, realism=realism)


def _export_packs(packs: Packs, path: Location, *, force: bool) -> ExportResult:
    require_extra("parquet", f"{path}: parquet", "pyarrow")
    import pyarrow as pa
    import pyarrow.parquet

    replace, index = check_new(path, force=force), packs.index
    indexes = [pack.index for pack in packs.packs]
    columns = {"tokens": pa.list_(pa.int32()), "rows": pa.int32(), "columns": pa.int32()}
    columns |= {"name": pa.string(), "caption": pa.string(), "label": pa.int64()}
    columns |= {"view": pa.int32()} if any(one.preprocessing.views > 1 for one in indexes) else {}
    columns |= {"split": pa.string()} if any(one.splits for one in indexes) else {}
    label = (
        {"label": {"names": list(map(_valid, packs.classes)), "_type": "ClassLabel"}}
        if packs.classes
        else {}
    )
    about = index.model_dump(include={"model", "stride", "codebook_size", "preprocessing"})
    metadata = {"huggingface": {"info": {"features": label}}, "vqtok": about}
    schema = pa.schema(columns, {key: json.dumps(value) for key, value in metadata.items()})
    count = 0
    with (
        staged(path, replace=replace) as partial,
        partial.open("xb") as file,
        pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer,
    ):
        for rows in _row_groups(packs):
            cells = {name: [row[name] for row in rows] for name in columns}
            ends = np.cumsum([0, *map(len, cells["tokens"])], dtype=np.int32)
            tokens = pa.ListArray.from_arrays(ends, np.concatenate(cells["tokens"], dtype=np.int32))
            writer.write_table(pa.table(cells | {"tokens": tokens}, schema))
            count += len(rows)
    return ExportResult([path], index.model.name, replace, rows=count)


def _row_groups(packs: Packs) -> Iterator[list[dict[str, Any]]]:
    """A row for each view."""
    rows: list[dict[str, Any]] = []
    tokens = 0
    splits = (split for pack in packs.packs for split in pack.splits())
    for position, split in enumerate(splits):
        encoded, label = packs.read(position)
        grids, info = encoded
        shared = {
            "rows": grids.shape[1],
            "columns": grids.shape[2],
            "name": _valid(encoded.name),
            "caption": _valid(caption_in(info.texts)),
            "label": label,
            "split": _valid(info.split or split),
        }
        rows += [shared | {"tokens": grid.ravel(), "view": n} for n, grid in enumerate(grids)]
        tokens += grids.size
        if tokens >= _GROUP_TOKENS or len(rows) >= _GROUP_ROWS:
            yield rows
            rows, tokens = [], 0
    if rows:
        yield rows


def _valid(text: str) -> str:
    """A file name need not be UTF-8, but parquet's strings must."""
    return text.encode(errors="backslashreplace").decode()
