"""Packs as parquet, or a model as ONNX."""

import os
from dataclasses import dataclass

from vqtok.errors import UsageError, require_extra
from vqtok.jobs.export_packs import PackExport
from vqtok.models import hub
from vqtok.models.catalog import ModelSpec, recorded_model
from vqtok.models.file import check_realism
from vqtok.runtime.progress import Progress, no_progress
from vqtok.sources.selection import Names, listed
from vqtok.storage.inputs import Inputs, as_list, input_paths
from vqtok.storage.locations import Location, PathLike, check_new, expanded, settled, write
from vqtok.storage.lock import owning
from vqtok.storage.remote import Url
from vqtok.tokens.parquet import is_parquet


@dataclass(frozen=True)
class ExportResult:
    output: Location
    files: list[Location]
    model: str
    replaced: int
    rows: int | None = None  # of parquet files
    splits: dict[str, int] | None = None  # the rows of each, in a folder
    realism: float | None = None  # built into an ONNX decoder


def export(
    source: Inputs | ModelSpec,
    output: PathLike,
    *,
    split: str | None = None,
    fields: Names | None = None,
    shard_size: int | None = None,
    realism: float | None = None,
    force: bool = False,
    on_progress: Progress = no_progress,
) -> ExportResult:
    """What `vqtok export` does: packs to parquet files, or a model to a folder of ONNX files."""
    path = settled(output)
    sources = as_list(source)
    is_file = is_parquet(path)
    is_folder = str(output).endswith(("/", "\\")) or path.is_dir() or not path.suffix
    if not (is_file or is_folder):
        raise UsageError(
            f"{path}: packs are exported to a folder or a .parquet file, and a model to a folder. "
            "End a folder's name with /."
        )
    if shard_size is not None and (is_file or shard_size < 1):
        raise UsageError("`shard_size` must be at least 1, and is for a folder of parquet files.")
    if not is_file and len(sources) == 1 and not _is_tokens(sources[0]):
        if split or fields or shard_size:
            raise UsageError(
                f"{sources[0]}: is not a pack, which `split`, `fields` and `shard_size` are for. "
                "Name a pack, or leave those out."
            )
        return _export_model(sources[0], path, realism, force=force)
    if realism is not None:
        raise UsageError("`realism` is for a decoder, not for tokens. Leave it out.")
    require_extra("parquet", f"{path}: parquet", "pyarrow")
    job = PackExport(input_paths(sources), split, listed(fields, ","), on_progress)
    model = job.columns.record.model.name
    if is_file:
        replaced = check_new(path, force=force)
        return ExportResult(path, [path], model, replaced, job.write_file(path, replace=replaced))
    with owning(path):
        files, splits, count = job.write_folder(path, shard_size, force=force)
    return ExportResult(path, files, model, count, sum(splits.values()), splits)


def _is_tokens(source: ModelSpec) -> bool:
    """Stored tokens can also name a model, but here they stand for themselves."""
    if not isinstance(source, str | os.PathLike | Url) or hub.is_on_hub(source):
        return False
    path = expanded(source)[0]
    return path.exists() and recorded_model(path) is not None


def _export_model(
    model: ModelSpec, folder: Location, realism: float | None, *, force: bool
) -> ExportResult:
    check_realism(realism)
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
    return ExportResult(folder, files, tokenizer.name, replaced, realism=realism)
