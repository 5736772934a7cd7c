"""Exact nearest-code search on a CPU, in bounded memory.

The expanded distance ‖e‖² − 2 z·e is fast in fp32 but misorders near-ties. So it only nominates
candidates, with a margin wider than its rounding error. Direct distance in fp64 then picks among
them, lowest index first, which makes the answer independent of chunk size and threads.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vqtok.runtime.precision import full_precision

# With more dimensions, boxes rule out too few cells to pay for themselves.
MOST_NARROW_DIM = 16
_CELL_SIZE = 256
# BLAS keeps a product this small on one core, in whose cache the scores are then read.
_BLOCK_ROWS = 32
_CHUNK_VALUES = 1 << 22
_MOST_PENDING_CANDIDATES = 1 << 18
# Squares of larger values overflow fp32. Only a diverged network gets there.
_LARGEST_VALUE = 1e15

Candidates = tuple[np.ndarray, np.ndarray]  # rows of the latents, and a code for each


class CodeSearch:
    """A codebook arranged for repeated searches.

    Codes are split into k-d cells, and a latent is only scored against the cells whose bounding
    box could hold its nearest code. Wide codes are all scored, in one matrix product.
    """

    def __init__(self, codebook: Tensor) -> None:
        self.codebook = _finite(codebook)
        self._codes = self.codebook.numpy()
        squares = self.codebook.square().sum(1, keepdim=True)
        self._longest = float(squares.max().sqrt())
        self._squares = squares[:, 0]
        self._is_wide = codebook.shape[1] > MOST_NARROW_DIM
        if self._is_wide:
            return
        # [z, 1, t] · [−2e, ‖e‖², −1] is the expanded distance less a threshold t.
        weights = torch.cat([-2 * self.codebook, squares, -torch.ones_like(squares)], 1)
        self._cells = _split_into_cells(self._codes)
        cells = torch.from_numpy(self._cells)
        self._cell_weights = weights[cells].mT.contiguous().numpy()
        members = self.codebook[cells].mT.contiguous()
        self._low, self._high = members.amin(2).T[..., None], members.amax(2).T[..., None]

    def __call__(self, latents: Tensor) -> Tensor:
        """(..., d) -> (...) int64."""
        flat = _finite(latents).reshape(-1, self.codebook.shape[1])
        search = self._exhaustive if self._is_wide else self._pruned
        scored = len(self._codes if self._is_wide else self._cells)
        rows = _CHUNK_VALUES // max(scored, _CELL_SIZE)
        indices = np.empty(len(flat), np.int64)
        with np.errstate(all="ignore"):  # some BLAS libraries raise flags for no cause
            for start in range(0, len(flat), rows):
                indices[start : start + rows] = search(flat[start : start + rows])
        return torch.from_numpy(indices).reshape(latents.shape[:-1])

    def _exhaustive(self, latents: Tensor) -> np.ndarray:
        with full_precision(latents.device):
            scores = torch.addmm(self._squares, latents, self.codebook.T, alpha=-2).numpy()
        best = _Best(latents.numpy(), self._codes, scores.argmin(1))
        near = np.flatnonzero(scores <= self._thresholds(best).numpy()[:, None])
        step = _CHUNK_VALUES // latents.shape[1]
        for start in range(0, len(near), step):
            best.consider([np.divmod(near[start : start + step], len(self._codes))])
        return best.indices

    def _pruned(self, latents: Tensor) -> np.ndarray:
        bounds = latents.new_zeros(len(self._cells), len(latents))
        for column, low, high in zip(latents.T.contiguous(), self._low, self._high, strict=True):
            gap = column.clamp(low, high).sub_(column)
            bounds.addcmul_(gap, gap)
        lower_bounds = bounds.numpy()
        queries = torch.nn.functional.pad(latents, (0, 2), value=0.0)
        queries[:, -2] = 1

        # The closest cell gives a first answer, and with it a radius that rules out most cells.
        closest = lower_bounds.argmin(0) == np.arange(len(self._cells))[:, None]
        first = np.empty(len(latents), np.int64)
        for cell, rows, scores in self._score(queries, closest):
            first[rows] = cell[scores.argmin(1)]
        best = _Best(latents.numpy(), self._codes, first)

        queries[:, -1] = self._thresholds(best)
        radius = (best.distances * 1.0001 + 1e-30).astype(np.float32)
        pending: list[Candidates] = []
        count = 0
        for cell, rows, scores in self._score(queries, lower_bounds <= radius):
            row, member = np.divmod(np.flatnonzero(scores <= 0), len(cell))
            pending.append((rows[row], cell[member]))
            count += len(row)
            if count > _MOST_PENDING_CANDIDATES:
                best.consider(pending)
                pending, count = [], 0
        best.consider(pending)
        return best.indices

    def _score(self, queries: Tensor, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """For each cell: its codes, the rows that (cells, N) `wanted` marks, and their scores."""
        values = queries.numpy()
        for cell, weights, mask in zip(self._cells, self._cell_weights, wanted, strict=True):
            rows = np.flatnonzero(mask)
            if len(rows):
                filled = np.zeros(-(-len(rows) // _BLOCK_ROWS) * _BLOCK_ROWS, np.intp)
                filled[: len(rows)] = rows
                scores = values.take(filled.reshape(-1, _BLOCK_ROWS), 0) @ weights
                yield cell, rows, scores.reshape(len(filled), -1)[: len(rows)]

    def _thresholds(self, best: "_Best") -> Tensor:
        """The expanded distance that no code at least as near as the best so far can exceed."""
        squares = np.einsum("nd,nd->n", best.latents, best.latents)
        length = np.sqrt(squares)
        reach = np.minimum(self._longest, length + np.sqrt(best.distances))
        rounding = 2 * (best.latents.shape[1] + 4) * np.finfo(np.float32).eps
        margin = rounding * reach * (2 * length + reach) + 1e-15 * squares + 1e-30
        return torch.from_numpy(best.distances - squares + margin).float()


class _Best:
    """The nearest code so far for each latent, by direct fp64 distance."""

    def __init__(self, latents: np.ndarray, codes: np.ndarray, indices: np.ndarray) -> None:
        self.latents = latents.astype(np.float64)
        self.codes = codes
        self.indices = indices
        self.distances = np.square(self.latents - codes.take(indices, 0)).sum(1)

    def consider(self, candidates: list[Candidates]) -> None:
        if not candidates:
            return
        rows, indices = (np.concatenate(part) for part in zip(*candidates, strict=True))
        new = indices != self.indices[rows]
        rows, indices = rows[new], indices[new]
        distances = np.square(self.latents.take(rows, 0) - self.codes.take(indices, 0)).sum(1)
        before = self.distances.copy()
        np.minimum.at(self.distances, rows, distances)
        self.indices[self.distances < before] = len(self.codes)
        winners = distances == self.distances[rows]
        np.minimum.at(self.indices, rows[winners], indices[winners])


def _finite(vectors: Tensor) -> Tensor:
    return vectors.detach().float().nan_to_num().clamp_(-_LARGEST_VALUE, _LARGEST_VALUE)


def _split_into_cells(codes: np.ndarray) -> np.ndarray:
    """(cells, members) code indices, by halving along the widest axis. A few may repeat."""
    depth = max(0, (len(codes) // _CELL_SIZE).bit_length() - 1)
    members = -(-len(codes) // 2**depth)
    cells = np.resize(np.arange(len(codes)), (1, members << depth))
    for _ in range(depth):
        sample = cells[:, :: max(1, cells.shape[1] // 64)]
        axes = codes[sample].var(1, dtype=np.float64).argmax(1)
        half = cells.shape[1] // 2
        order = codes[cells, axes[:, None]].argpartition(half, axis=1)
        cells = np.take_along_axis(cells, order, 1).reshape(-1, half)
    return cells
