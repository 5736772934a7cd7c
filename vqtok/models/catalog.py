"""Finding a model file: by bundled name, by path, or by the fingerprint in stored tokens."""

import os
from collections.abc import Sequence
from pathlib import Path

from vqtok.errors import UsageError, VqtokError, reading
from vqtok.models.file import ModelInfo, read_model_info
from vqtok.tokens.file import ModelName
from vqtok.tokens.stored import StoredTokens

DEFAULT_MODEL = "f8"
MODEL_FILE = "model.safetensors"

ModelSpec = str | os.PathLike[str]


def bundled_paths() -> dict[str, Path]:
    """By full name, in order of stride and then version."""
    package = Path(__file__).parent.parent
    # A wheel carries the models inside the package; a checkout has them beside it.
    folder = package / "bundled" if (package / "bundled").is_dir() else package.parent / "models"
    paths = {path.stem: path for path in folder.glob("f*-v*.safetensors")}
    order = sorted(paths, key=lambda name: [int(part) for part in name[1:].split("-v")])
    return {name: paths[name] for name in order}


def bundled_models() -> list[ModelInfo]:
    """The models that come with vqtok."""
    return [read_model_info(path) for path in bundled_paths().values()]


def model_choices() -> str:
    families = dict.fromkeys(name.partition("-")[0] for name in bundled_paths())
    return f"{', '.join(families)}, a model file or a run folder"


def name_of(info: ModelInfo) -> ModelName:
    return ModelName(name=info.name, fingerprint=info.fingerprint)


def find_model(spec: ModelSpec) -> Path:
    """A bundled name (`f8` is the newest `f8-v…`), a model file, or a folder that holds one."""
    return _candidates(spec)[0]


class TokenModels:
    """Finds the model of stored tokens. A named model is used or refused, never swapped."""

    def __init__(self, named: Sequence[ModelSpec]) -> None:
        self.named = named
        self._found: dict[tuple[str | None, Path | None], Path] = {}

    def path_for(self, stored: StoredTokens) -> Path:
        # A bare grid always needs its model named; its sidecar only rules out a wrong one.
        info, pack, label = stored.origin if self.named else stored.info, stored.pack, stored.label
        key = (info.model.fingerprint if info else None, pack)
        if key not in self._found:
            self._found[key] = self._search(info.model, pack, label) if info else self._bare(label)
        return self._found[key]

    def _bare(self, label: object) -> Path:
        if len(self.named) != 1:
            raise UsageError(
                f"{label}: a bare grid does not name its model, and the wrong one would give "
                f"garbage. Pass one -m: {model_choices()}."
            )
        return find_model(self.named[0])

    def _search(self, wanted: ModelName, pack: Path | None, label: object) -> Path:
        paths = [path for spec in self.named for path in _candidates(spec)]
        if not self.named:
            copies = [pack / MODEL_FILE] if pack and (pack / MODEL_FILE).exists() else []
            paths = [*copies, *bundled_paths().values()]
        for path in paths:
            if read_model_info(path).fingerprint == wanted.fingerprint:
                return path
        if self.named:
            raise wrong_model(label, wanted, name_of(read_model_info(paths[0])))
        raise VqtokError(
            f"{label}: was made with the model {wanted}, which is not bundled. "
            "Name its file or run folder with -m."
        )


def wrong_model(name: object, wanted: ModelName, given: ModelName) -> VqtokError:
    return VqtokError(
        f"{name}: was made with the model {wanted}, not {given}. Name that one with -m."
    )


def _candidates(spec: ModelSpec) -> list[Path]:
    """The model that `spec` means, then the earlier ones that a run folder has kept."""
    path = Path(spec)
    bundled = [p for name, p in bundled_paths().items() if spec in (name, name.partition("-")[0])]
    with reading(path):
        if bundled and (path / MODEL_FILE).exists():
            raise VqtokError(
                f"{spec}: is both a bundled model and a folder here. Write ./{spec} for the "
                f"folder, or {bundled[-1]} for the bundled one."
            )
        if bundled:
            return bundled[-1:]
        if path.is_file():
            return [path]
        if not path.is_dir():
            raise VqtokError(f"{spec}: no such model. Use {model_choices()}.")
        if not (path / MODEL_FILE).exists():
            raise VqtokError(
                f"{spec}: holds no {MODEL_FILE}. If its training was cut short, finish it with "
                "train --resume."
            )
        kept = sorted(path.glob("model-*.safetensors"), key=os.path.getmtime, reverse=True)
    return [path / MODEL_FILE, *kept]
