"""What a run keeps on disk: checkpoint, log, models and the picture of samples."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from vqtok.errors import VqtokError, damaged, reading
from vqtok.images.sheet import draw_sheet
from vqtok.images.write import Stamp, write_picture
from vqtok.models.file import StoredModel
from vqtok.stats.log import LOG_FILE, read_log
from vqtok.storage.atomic import write_bytes, writing
from vqtok.storage.records import Record, open_safetensors, safetensors_bytes
from vqtok.tokens.collection import MODEL_FILE, PACK_INDEX
from vqtok.training.data import centre

_SAMPLE_SIDE = 256
_SAMPLES = 8


class CheckpointInfo(Record):
    KIND: ClassVar[str] = "checkpoint"
    VERSION: ClassVar[int] = 2

    recipe: dict[str, Any]
    step: int = 0
    seconds: float = 0.0
    data_signature: str  # of the images' names
    content_signature: str = ""  # of their bytes; version 1 has none
    # The options that say which images are which split. A run from before 0.3.0 took them all.
    selection: dict[str, Any] | None = None
    before: dict[str, Any] | None = None  # the validation figures of the model it started from
    base_fingerprint: str | None = None
    custom_parts: dict[str, str] = Field(default_factory=dict)  # the names of their classes
    state_sha256: str = ""


class RunFolder:
    def __init__(self, path: Path) -> None:
        if os.path.isfile(path):
            raise VqtokError(
                f"{path}: is a file, but a run needs a folder. Choose another `output`."
            )
        self.path = path
        self.model = path / MODEL_FILE
        self.checkpoint = path / "checkpoint.safetensors"
        self.log = path / LOG_FILE
        self.samples = path / "samples.png"
        self.tensorboard = path / "tensorboard"

    def can_resume(self) -> bool:
        with reading(self.checkpoint):
            return self.checkpoint.exists()

    def check_unused(self) -> None:
        resuming = "`resume=True` to continue that run, " if self.can_resume() else ""
        for path in (self.model, self.checkpoint, self.log, self.samples):
            with writing(path):
                if path.exists():
                    raise VqtokError(
                        f"{path}: already exists. Pass {resuming}`force=True` to start over (a "
                        "finished model is kept), or choose another `output`."
                    )

    def check_replaceable(self) -> None:
        """--force replaces a run, but not a pack's model, nor a picture of the user's."""
        if (self.path / PACK_INDEX).exists():
            raise VqtokError(f"{self.path}: is a pack. Give the run a folder of its own.")
        for path in (self.samples, self.log):
            if path.exists() and not (self.checkpoint.exists() or self.model.exists()):
                raise VqtokError(
                    f"{path}: is not from a vqtok run. Move it, or choose another `output`."
                )

    def save_checkpoint(self, info: CheckpointInfo, state: dict[str, np.ndarray]) -> None:
        info = info.model_copy(update={"state_sha256": _checksum(state)})
        write_bytes(self.checkpoint, safetensors_bytes(state, info), durable=True)

    def read_checkpoint(self) -> tuple[CheckpointInfo, dict[str, np.ndarray]]:
        with open_safetensors(self.checkpoint) as (file, metadata):
            info = CheckpointInfo.from_json(metadata or "", self.checkpoint)
            names = file.keys()
            state = {name: file.get_tensor(name) for name in names}
        if info.state_sha256 != _checksum(state):
            raise damaged(self.checkpoint, "its tensors do not match their checksum")
        return info, state

    def save_model(self, model: StoredModel) -> Path | None:
        """Tokens may have been made with the model already here, so it is kept. Returns where."""
        kept = None
        new = model.to_bytes()
        with reading(self.model):
            old = self.model.read_bytes() if self.model.exists() else new
        if old != new:
            kept = self.path / f"model-{hashlib.sha256(old).hexdigest()[:12]}.safetensors"
            write_bytes(kept, old, durable=True)
        write_bytes(self.model, new, durable=True)
        return kept

    def rewind_log(self, step: int) -> None:
        """Drop what was logged after the checkpoint, since those steps run again."""
        entries = read_log(self.log) if step and self.log.exists() else []
        lines = [json.dumps(entry) + "\n" for entry in entries if entry["step"] <= step]
        write_bytes(self.log, "".join(lines).encode())

    def append_log(self, entry: dict[str, float]) -> None:
        with writing(self.log), self.log.open("a") as file:
            file.write(json.dumps(entry, allow_nan=False) + "\n")

    def save_samples(self, pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
        """Originals on the left, each with its reconstruction on the right."""
        pairs = pairs[:_SAMPLES]
        side = min(_SAMPLE_SIDE, max(max(original.shape[:2]) for original, _ in pairs))
        zoom = _SAMPLE_SIDE // side
        patches = [centre(x, side).repeat(zoom, 0).repeat(zoom, 1) for pair in pairs for x in pair]
        sheet = draw_sheet(patches, len(patches), side * zoom, side * zoom, columns=4)
        write_picture(self.samples, sheet, Stamp())


def _checksum(state: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(name.encode() + state[name].tobytes())
    return digest.hexdigest()
