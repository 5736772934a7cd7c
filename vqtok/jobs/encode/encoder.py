"""From samples to their tokens, with the figures of what was encoded."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from vqtok.jobs.encode.model import ChosenModel
from vqtok.jobs.encode.settings import Settings
from vqtok.runtime.workers import Workers
from vqtok.sources.read_ahead import ReadResult
from vqtok.sources.sample import Sample
from vqtok.sources.selection import Selection
from vqtok.sources.total import Total
from vqtok.stats.usage import CodebookUsage
from vqtok.tokens.info import Encoded


@dataclass
class Figures:
    usage: CodebookUsage  # of the tokens that the job has made or read
    encoded: int = 0
    measured: int = 0
    psnr_sum: float = 0.0


class Encoder:
    def __init__(self, settings: Settings, model: ChosenModel) -> None:
        self._settings, self._model = settings, model
        self.figures = Figures(CodebookUsage(model.info.config.codebook_size))
        self._done = 0

    def run(
        self,
        samples: Callable[[Workers], Iterable[Sample]],
        selection: Selection,
        total: Total,
        held: Callable[[str], tuple[str, ...]],
    ) -> Iterator[tuple[Sample, ReadResult, Encoded | None]]:
        """A sample that failed, was passed over or is `held` already has no new tokens."""
        # Not at the top, since a job with nothing to do needs no torch.
        from vqtok.jobs.encode.network import BatchEncoder
        from vqtok.jobs.pipeline import Pipeline

        settings, tokenizer, figures = self._settings, self._model.tokenizer, self.figures
        network = BatchEncoder(tokenizer, settings.metrics)
        describe = tokenizer.describer(self._model.options)
        pipeline = Pipeline(self._model.options, selection, settings.workers, total.is_large)
        for sample, read, made in pipeline.run(samples, network, tokenizer.limits(), held):
            encoded = None
            if read.picture and made:
                encoded = Encoded(made.grids, describe(read.picture, sample.name, read.digest))
                figures.measured += made.psnr is not None
                figures.psnr_sum += made.psnr or 0.0
            yield sample, read, encoded
            self._done += 1
            settings.on_progress(self._done, total.expected(self._done))

    def count(self, stored: Encoded, *, is_new: bool) -> None:
        self.figures.usage.add(stored.grids)
        self.figures.encoded += is_new
