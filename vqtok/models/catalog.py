"""Finding a model: by name, by path, or by the fingerprint in stored tokens."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Protocol

from vqtok.errors import UsageError, VqtokError, reading
from vqtok.models import hub, public
from vqtok.models.factory import Factory, names_factory
from vqtok.models.file import ModelInfo, needs_import, read_model_info
from vqtok.storage.locations import Location, PathLike, local_copy, located
from vqtok.storage.records import kind_of_file
from vqtok.storage.remote import Url
from vqtok.tokens.collection import MODEL_FILE, Collection
from vqtok.tokens.file import TOKEN_SUFFIXES, read_sidecar, read_token_file
from vqtok.tokens.folder import described_files
from vqtok.tokens.info import ModelName
from vqtok.tokens.parquet import export_files, export_folder, read_export
from vqtok.tokens.stored import StoredTokens

DEFAULT_MODEL = "f8"

_CHECKPOINT_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")


class LoadedModel(Protocol):
    """A Tokenizer, or a factory's."""

    @property
    def info(self) -> ModelInfo: ...


ModelSpec = PathLike | LoadedModel
Model = Path | LoadedModel


def info_of(model: Model) -> ModelInfo:
    return read_model_info(model) if isinstance(model, Path) else model.info


@cache
def bundled() -> dict[Path, ModelInfo]:
    """In order of stride and then version."""
    package = Path(__file__).parent.parent
    # A wheel carries the models inside the package; a checkout has them beside it.
    folder = package / "bundled" if (package / "bundled").is_dir() else package.parent / "models"
    paths = sorted(
        folder.glob("f*-v*.safetensors"),
        key=lambda path: [int(part) for part in path.stem[1:].split("-v")],
    )
    return {path: read_model_info(path) for path in paths}


def bundled_models() -> list[ModelInfo]:
    """The models that come with vqtok."""
    return list(bundled().values())


def is_bundled(info: ModelInfo) -> bool:
    return any(
        (info.name, info.weights_sha256) == (model.name, model.weights_sha256)
        for model in bundled_models()
    )


def name_of(info: ModelInfo) -> ModelName:
    weights = None if is_bundled(info) else info.weights_sha256[:16]
    return ModelName(name=info.name, fingerprint=info.fingerprint, weights=weights)


def find_model(spec: ModelSpec) -> Model:
    """The model with which `spec` starts something new: for `f8`, the newest `f8-v…`."""
    return _candidates(spec)[0]


def model_of(
    place: object, wanted: ModelName, named: Sequence[ModelSpec] = (), pack: Location | None = None
) -> list[Model]:
    """The models that can decode tokens, newest first. A named one is never swapped for another."""
    if named:
        paths = [path for spec in named for path in _candidates(spec)]
        if matches := [p for p in paths if info_of(p).fingerprint == wanted.fingerprint]:
            return matches
        raise wrong_model(place, wanted, name_of(info_of(paths[0])))
    copy = local_copy(pack / MODEL_FILE) if pack and (pack / MODEL_FILE).exists() else None
    if copy and read_model_info(copy).fingerprint == wanted.fingerprint:
        return [copy]
    for path, info in bundled().items():
        if info.fingerprint == wanted.fingerprint:
            if name_of(info) == wanted:
                return [path]
            raise VqtokError(
                f"{place}: was made with {wanted.name}, which has the tokens of {info.name} but "
                f"its own decoder. Pass `model={wanted.name!r}` (its run folder or file) for that "
                f"one, or `model={info.name!r}` for the stock one."
            )
    for path in filter(None, map(public.cached, public.PUBLIC_MODELS)):
        found = name_of(read_model_info(path))
        if (found.fingerprint, found.weights) == (wanted.fingerprint, wanted.weights):
            return [path]
    advice = "Name its file, run folder or package:factory with `model`."
    if wanted.name in public.PUBLIC_MODELS and not public.cached(wanted.name):
        advice = f"Pass `model={wanted.name!r}`, which fetches it."
    raise VqtokError(f"{place}: was made with the model {wanted}, which is not bundled. {advice}")


def recorded_model(path: Location) -> ModelName | None:
    """The model of a pack, export, token folder or token file. None if it is none of those."""
    if (isinstance(path, Url) or path.is_dir()) and (collection := Collection.read(path)):
        return collection.model
    if files := export_files(path):
        return read_export(files[0]).record.model
    if isinstance(path, Url):
        return None
    if path.is_dir():
        models = {info.model.fingerprint: info.model for _, info in described_files(path)}
        return models.popitem()[1] if len(models) == 1 else None
    if path.suffix.lower() in TOKEN_SUFFIXES:
        with suppress(VqtokError):
            info = read_token_file(path, None)[1] or read_sidecar(path)
            return info.model if info else None
    return None


class TokenModels:
    """Finds the model of stored tokens, once for each."""

    def __init__(self, named: Sequence[ModelSpec]) -> None:
        self.named = named
        self._found: dict[tuple[ModelName | None, Location | None], Model] = {}

    def model_for(self, stored: StoredTokens) -> Model:
        wanted = stored.origin.model if stored.origin else None
        key = (wanted, stored.pack)
        if key not in self._found:
            self._found[key] = (
                model_of(stored.place, wanted, self.named, stored.pack)[0]
                if wanted
                else self._for_bare(stored.place)
            )
        return self._found[key]

    def _for_bare(self, place: object) -> Model:
        problem = f"{place}: a bare grid does not name its model, and a wrong one gives garbage."
        if len(self.named) != 1:
            example = info_of(find_model(DEFAULT_MODEL)).name
            raise UsageError(
                f"{problem} Pass one `model`: a full name such as {example}, "
                "the pack that it was modelled on, or a model file."
            )
        versions = {info_of(p).fingerprint: p for p in _candidates(self.named[0])[::-1]}
        if len(versions) > 1:
            names = [info_of(p).name if p in bundled() else str(p) for p in versions.values()]
            choices = " or ".join(f"`model={name!r}`" for name in names)
            raise UsageError(
                f"{problem} {self.named[0]} has several versions, so pass {choices} "
                "(the newest), or the pack that it was modelled on."
            )
        return versions.popitem()[1]


def wrong_model(place: object, wanted: ModelName, given: ModelName) -> VqtokError:
    return VqtokError(
        f"{place}: was made with the model {wanted}, not {given}. Name that one with `model`."
    )


def _candidates(spec: ModelSpec) -> list[Model]:
    """Every model that `spec` has meant, newest first."""
    if not isinstance(spec, str | os.PathLike | Url):
        if not hasattr(type(spec), "info"):
            raise UsageError(f"A {type(spec).__name__} is not a model. Pass vqtok.wrap(module, …).")
        return [spec]
    if hub.is_on_hub(spec):
        return [_published(str(spec))]
    if isinstance(path := located(spec), Url):
        if wanted := recorded_model(path):
            return model_of(path, wanted, pack=export_folder(path))
        if not path.is_file():
            raise VqtokError(f"{path}: is neither a model file nor a pack. Check the URL.")
        return [local_copy(path)]
    versions: list[Model] = [p for p in bundled() if spec in (p.stem, p.stem.partition("-")[0])]
    versions.reverse()
    with reading(path):
        is_run = (path / MODEL_FILE).exists()
        if versions and is_run and not Collection.read(path):
            raise VqtokError(
                f"{spec}: is both a bundled model and a folder here. Write ./{spec} for the "
                f"folder, or {versions[0]} for the bundled one."
            )
        if versions:
            return versions
        if isinstance(spec, str) and spec in public.PUBLIC_MODELS:
            if is_run and not Collection.read(path):
                raise VqtokError(
                    f"{spec}: is both a public model and a folder here. Write ./{spec} for the "
                    "folder, or work from elsewhere for the public one."
                )
            return [public.fetched(spec)]
        if isinstance(spec, str) and names_factory(spec) and not path.exists():
            return [Factory(spec)]
        if not is_run and _is_foreign(path):
            raise needs_import(spec)
        if is_run:
            kept = sorted(path.glob("model-*.safetensors"), key=os.path.getmtime, reverse=True)
            return [path / MODEL_FILE, *kept]
        if wanted := recorded_model(path):
            return model_of(spec, wanted, pack=export_folder(path))
        if path.is_file() and path.suffix.lower() != ".npy":
            return [path]
        if (path / "checkpoint.safetensors").exists():
            raise VqtokError(
                f"{spec}: holds no finished model. Finish it by training with `resume=True`."
            )
        problem = "does not name one model" if path.exists() else "no such model, file or folder"
    families = ", ".join(dict.fromkeys(p.stem.partition("-")[0] for p in bundled()))
    raise VqtokError(
        f"{spec}: {problem}. Use {families} or another name from `vqtok models`, a model file, a "
        "run folder, stored tokens, or package:factory."
    )


def _is_foreign(path: Path) -> bool:
    """Whether it is another program's pickle, or a folder that diffusers saved."""
    if path.is_dir():
        return any((path / name).exists() for name in ("config.json", "model_index.json"))
    return path.suffix.lower() in _CHECKPOINT_SUFFIXES and path.exists() and not kind_of_file(path)


def _published(url: str) -> Path:
    if url.endswith(_CHECKPOINT_SUFFIXES):
        raise needs_import(url)
    path = hub.fetch(url if url.endswith(".safetensors") else f"{url.rstrip('/')}/{MODEL_FILE}")
    if path is None and url.endswith(".safetensors"):
        raise VqtokError(f"{url}: no such file in that repository. Check its name.")
    if path is None or kind_of_file(path) is None:
        raise needs_import(url)
    return path
