"""A stream of image sources through the network: read ahead, batch, measure a sample."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from vqtok.errors import VqtokError
from vqtok.images.read import Picture, ReadOptions
from vqtok.prefetch import prefetch
from vqtok.sources.sample import ImageSource
from vqtok.stats import quality as metrics
from vqtok.stats.usage import CodebookUsage
from vqtok.tokenizer import Tokenizer
from vqtok.tokens.file import Tokens

# Given a source and its hash: its stored tokens if they still hold, else None.
Lookup = Callable[[ImageSource, str], Tokens | None]
# Given a source that cannot be read: the tokens to pass on for it, if any.
Fallback = Callable[[ImageSource], Tokens | None]
Numbered = tuple[int, ImageSource]

_LARGEST_BATCH = 256


@dataclass
class Tally:
    """What one rank has done."""

    usage: CodebookUsage
    encoded: int = 0
    unchanged: int = 0
    pixels: int = 0
    multi_frame: int = 0
    measured: int = 0
    psnr_sum: float = 0.0
    failed: dict[int, str] = field(default_factory=dict)


@dataclass(slots=True)
class Item:
    number: int
    source: ImageSource
    digest: str = ""
    texts: dict[str, str] = field(default_factory=dict)
    picture: Picture | None = None
    tokens: Tokens | None = None
    needs_writing: bool = True
    problem: str = ""


class Encoding:
    def __init__(
        self,
        tokenizer: Tokenizer,
        options: ReadOptions,
        measured: Callable[[int], bool],
        advance: Callable[[], None],
    ) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.tally = Tally(CodebookUsage(tokenizer.codebook_size))
        self._measured, self._advance = measured, advance

    def run(
        self, sources: Iterable[Numbered], lookup: Lookup, fallback: Fallback = lambda _: None
    ) -> Iterator[Item]:
        """The sources that have tokens, in order. Unreadable ones go to `tally.failed`."""
        batch: list[Item] = []
        shape = None
        for item in prefetch(partial(self._read, lookup, fallback), sources, _bytes_of):
            if item.picture and item.picture.pixels.shape != shape:
                yield from self._finish(batch)
                batch, shape = [], item.picture.pixels.shape
            batch.append(item)
            pixels = (len(batch) + 1) * _bytes_of(item) // 3
            if len(batch) == _LARGEST_BATCH or pixels > self.tokenizer.pass_pixels:
                yield from self._finish(batch)
                batch = []
        yield from self._finish(batch)

    def _read(self, lookup: Lookup, fallback: Fallback, numbered: Numbered) -> Item:
        item = Item(*numbered)
        try:
            item.digest, item.texts = item.source.digest(), item.source.texts()
            stored = lookup(item.source, item.digest)
            if stored and stored.info:
                item.needs_writing = stored.info.texts != item.texts
                item.tokens = Tokens(
                    stored.grid, stored.info.model_copy(update={"texts": item.texts})
                )
            else:
                item.picture = item.source.picture(self.options)
        except VqtokError as error:
            item.problem, item.tokens = str(error), fallback(item.source)
        return item

    def _finish(self, batch: list[Item]) -> Iterator[Item]:
        self._encode(batch)
        tally = self.tally
        for item in batch:
            if item.problem:
                tally.failed[item.number] = item.problem
            elif item.tokens and item.tokens.info:
                tally.encoded += item.picture is not None
                tally.unchanged += item.picture is None
                tally.pixels += item.tokens.info.width * item.tokens.info.height
                tally.multi_frame += item.tokens.info.source.frames > 1
                tally.usage.add(item.tokens.grid)
                item.picture = None
            if item.tokens:
                yield item
            self._advance()

    def _encode(self, batch: list[Item]) -> None:
        fresh = [(item, item.picture) for item in batch if item.picture]
        if not fresh:
            return
        grids = self.tokenizer.encode_pixels(stack([picture.pixels for _, picture in fresh]))
        for (item, picture), grid in zip(fresh, grids, strict=True):
            info = self.tokenizer.describe(
                picture, self.options, item.source.name, item.digest, item.texts
            )
            item.tokens = Tokens(grid, info)
            if self._measured(item.number):
                decoded = self.tokenizer.decode_grids(grid[None], info.width, info.height)[0]
                self.tally.measured += 1
                self.tally.psnr_sum += metrics.psnr(metrics.mse(picture.pixels, decoded))


def stack(arrays: list[np.ndarray]) -> np.ndarray:
    """A lone array, which may be huge, is not copied."""
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


def _bytes_of(item: Item) -> int:
    if item.picture:
        return item.picture.pixels.nbytes
    return item.tokens.grid.nbytes if item.tokens else 0
