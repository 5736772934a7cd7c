"""Token files that stand alone: one under a given name, or each beside its picture."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from vqtok.sources.sample import Sample, stem_of
from vqtok.storage.atomic import check_output, fitted
from vqtok.tokens.file import write_tokens
from vqtok.tokens.info import Encoded
from vqtok.tokens.output import Output


class LooseOutput(Output):
    """Every file is checked before any is written."""

    def __init__(
        self,
        samples: Iterable[Sample],
        file: Path | None,
        suffix: str,
        protected: Sequence[Path],
        *,
        bare: bool,
        force: bool,
    ) -> None:
        super().__init__()
        self._bare = bare
        self.files = [
            file or Path(fitted(s.place if s.shares_stem else stem_of(s.place), suffix))
            for s in samples
        ]
        self._exists = [check_output(f, force=force, inputs=protected) for f in self.files]

    def put(self, number: int, sample: Sample, encoded: Encoded) -> None:
        info = None if self._bare else encoded.info
        write_tokens(self.files[number], encoded.grids[0], info, replace=self._exists[number])
        self.changes["replaced"] += self._exists[number]
