"""Writing a pack's files, in an order that leaves it sound wherever a job is killed."""

from collections.abc import Sequence

from vqtok.jobs.encode.manifest import Manifest, PackIndex
from vqtok.jobs.encode.model import ChosenModel
from vqtok.storage import locations
from vqtok.storage.atomic import UnusableName
from vqtok.storage.locations import Location
from vqtok.tokens.collection import MODEL_FILE, PACK_INDEX, Collection, ShardEntry
from vqtok.tokens.shard import Packed, Shared, build_shard


class PackWriter:
    def __init__(
        self, folder: Location, wanted: PackIndex, model: ChosenModel, *, exists: bool
    ) -> None:
        self.folder, self.wanted, self.model, self._exists = folder, wanted, model, exists
        self._shared = Shared.of(wanted)

    def write_shard(self, samples: Sequence[Packed]) -> ShardEntry:
        if not self._exists:
            self._begin()
        entry, data = build_shard(self._shared, samples)
        self._write(entry.file, data)
        return entry

    def write_manifest(self, manifest: Manifest) -> None:
        if self._exists:  # a job that stores no picture leaves nothing
            self._write(manifest.file, manifest.to_json().encode())

    def copy_model(self, *, force: bool = False) -> None:
        if self.model.needs_copy and (force or not (self.folder / MODEL_FILE).exists()):
            self._write(MODEL_FILE, self.model.tokenizer.to_bytes())

    def _begin(self) -> None:
        """Of several parts that start at once, the first settles the pack's model and settings."""
        unfinished = self.wanted.model_copy(update={"finished": False, "places": {}})
        if not locations.write_if(self.folder / PACK_INDEX, unfinished.to_json().encode(), None):
            self.wanted.check_same(Collection.read(self.folder) or unfinished, self.folder)
        self.copy_model()
        self._exists = True

    def _write(self, file: str, data: bytes) -> None:
        try:
            locations.write(self.folder / file, data)
        except UnusableName:  # a commit has tidied away the temporary file
            locations.write(self.folder / file, data)
