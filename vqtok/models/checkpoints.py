"""Finding and reading other programs' checkpoints. This is the only code that reads a pickle."""

import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vqtok.errors import VqtokError, cause_of, reading
from vqtok.models import hub
from vqtok.models.conversion import FIRST_KEY
from vqtok.storage.records import kind_of_file

_SUFFIXES = (".safetensors", ".bin", ".ckpt", ".pt", ".pth")
_FOLDERS = ("", "vqvae/", "movq/")
_USUAL_FILES = [
    f"{stem}{suffix}{index}"
    for suffix in (".safetensors", ".bin")
    for stem in ("diffusion_pytorch_model", "model", "pytorch_model")
    for index in ("", ".index.json")
]
_MOST_FOREIGN_CLASSES = 64

Fetch = Callable[[str], Path | None]  # a file beside the checkpoint, by name, if there is one


class Checkpoint(NamedTuple):
    place: str
    sets: dict[str, dict[str, Tensor]]  # `plain`, and `ema` if the file keeps those apart
    config: dict[str, Any]  # diffusers' config.json, if there is one


class _Inert:
    """Stands in for any class or function that a pickle names, so that none of them runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(source: str) -> Checkpoint:
    """From a file, a folder, or either on the Hub."""
    if hub.is_on_hub(source):
        folder, _, file = source.rstrip("/").rpartition("/")
        folder, file = (
            (folder, file) if file.endswith((*_SUFFIXES, ".json")) else (source.rstrip("/"), "")
        )
        return _read(source, file, lambda name: hub.fetch(f"{folder}/{name}"))
    path = Path(source)
    if not path.exists():
        raise VqtokError(f"{path}: no such file or folder. Check the path.")
    root = path if path.is_dir() else path.parent

    def beside(name: str) -> Path | None:
        return root / name if (root / name).is_file() else None

    file = path.name if path.is_file() else ""
    if not file and not any(beside(f + name) for f in _FOLDERS for name in _USUAL_FILES):
        found = [
            p.relative_to(root).as_posix() for p in sorted(root.rglob("*")) if p.suffix in _SUFFIXES
        ]
        if len(found) > 1:
            raise VqtokError(
                f"{path}: holds several checkpoints ({', '.join(found):.200}). Name one."
            )
        file = found[0] if found else ""
    return _read(source, file, beside)


def _read(source: str, file: str, fetch: Fetch) -> Checkpoint:
    names = [file] if file else [folder + name for folder in _FOLDERS for name in _USUAL_FILES]
    name, path = next(((name, path) for name in names if (path := fetch(name))), ("", None))
    if path is None:
        raise VqtokError(
            f"{source}: has no checkpoint under a usual name. Check it, or name the file."
        )
    folder = name[: name.rfind("/") + 1]
    if name.endswith(".index.json"):
        sets = {"plain": _sharded(source, _json(path), lambda shard: fetch(folder + shard))}
    else:
        sets = _weight_sets(source, _load(source, path))
    is_diffusers = any(".down_blocks." in key for key in sets["plain"])
    config = fetch(f"{folder}config.json") if is_diffusers else None
    return Checkpoint(source, sets, _json(config) if config else {})


def _sharded(source: str, index: dict[str, Any], fetch: Fetch) -> dict[str, Tensor]:
    """Only the shards that hold the tokenizer are read."""
    shards = index.get("weight_map", {})
    prefix = next((key.removesuffix(FIRST_KEY) for key in shards if key.endswith(FIRST_KEY)), None)
    if prefix is None:
        return dict.fromkeys(shards, torch.empty(0))  # its keys will say what it is
    state: dict[str, Tensor] = {}
    for shard in sorted(
        {Path(shard).name for key, shard in shards.items() if key.startswith(prefix)}
    ):
        if (path := fetch(shard)) is None:
            raise VqtokError(f"{source}: its shard {shard} is missing. Download it.")
        state |= _weight_sets(source, _load(source, path))["plain"]
    return state


def _weight_sets(source: str, content: Any) -> dict[str, dict[str, Tensor]]:
    def tensors(part: Any) -> dict[str, Tensor]:
        items = part.items() if isinstance(part, Mapping) else ()
        return {k: v for k, v in items if isinstance(k, str) and isinstance(v, Tensor)}

    parts = content if isinstance(content, Mapping) else {}
    nested = (tensors(parts.get(key)) for key in ("state_dict", "model", "module"))
    plain, averaged = next(filter(None, nested), None) or tensors(parts), tensors(parts.get("ema"))
    if not (plain or averaged):
        raise VqtokError(
            f"{source}: holds no named weights; it seems to be a whole pickled object, or other "
            "data. Save the model's state_dict."
        )
    return {"plain": plain, "ema": averaged} if plain and averaged else {"plain": plain or averaged}


def _load(source: str, path: Path) -> Any:
    with reading(source), path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise VqtokError(f"{source}: is a Git LFS pointer, not the weights. Run git lfs pull.")
    if start[8:9] == b"{":
        return _load_safetensors(source, path)
    if not start.startswith((b"PK", b"\x80")):
        kind = f"a {path.suffix} file" if path.suffix not in ("", *_SUFFIXES) else "something else"
        raise VqtokError(
            f"{source}: is neither a torch nor a safetensors file, but {kind}. Name the weights."
        )
    if is_zip := zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in members:
            raise VqtokError(
                f"{source}: is a TorchScript program, as Cosmos's are. Run it through vqtok.wrap."
            )
        if "data.pkl" not in members:
            raise VqtokError(
                f"{source}: is a zip of other files. Unpack it, and name the checkpoint in it."
            )
    return _load_pickle(source, path, mapped=is_zip)


def _load_safetensors(source: str, path: Path) -> dict[str, Tensor]:
    if kind := kind_of_file(path):
        advice = (
            "Use it as it is, with `model`."
            if kind == "model"
            else "Name another program's weights."
        )
        raise VqtokError(f"{source}: is vqtok's own ({kind}). {advice}")
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}  # which maps them
    except SafetensorError as error:
        raise VqtokError(
            f"{source}: is truncated or damaged ({cause_of(error)}). Download it again."
        ) from error


def _load_pickle(source: str, path: Path, *, mapped: bool) -> Any:
    """Training leaves objects such as Lightning's callbacks beside the weights."""
    foreign: list[Any] = []
    while True:
        try:
            with (
                torch.serialization.safe_globals(foreign),
                warnings.catch_warnings(action="ignore"),
            ):
                return torch.load(path, "cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            found = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not found or len(foreign) == _MOST_FOREIGN_CLASSES:
                cause = re.search(r"(?:WeightsUnpickler error:|Trying to load)\s*(.*)", str(error))
                what = cause[1] if cause else "code"
                raise VqtokError(
                    f"{source}: holds more than weights and plain data ({what:.120}), "
                    "and nothing in it is ever run. If you trust it, save its state_dict alone."
                ) from None
            name = found[1] if "." in found[1] else f"builtins.{found[1]}"
            # A dict's items are set one by one, which torch allows only on the real thing.
            is_dict = name in ("builtins.dict", "collections.defaultdict")
            foreign.append(((lambda *_: {}) if is_dict else type("Inert", (_Inert,), {}), name))
        except Exception as error:  # a damaged pickle fails in many ways
            raise VqtokError(
                f"{source}: is truncated or damaged ({cause_of(error):.120}). Download it again."
            ) from error


def _json(path: Path) -> dict[str, Any]:
    try:
        with reading(path):
            found = json.loads(path.read_bytes())
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise VqtokError(f"{path}: is not a JSON object. Download it again.")
    return found
