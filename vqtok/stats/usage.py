"""How a codebook is used, pooled over every grid seen."""

import math

import numpy as np


class CodebookUsage:
    def __init__(self, codebook_size: int) -> None:
        self.counts = np.zeros(codebook_size, np.int64)

    def add(self, grid: np.ndarray) -> None:
        np.add.at(self.counts, grid.ravel(), 1)

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def codes_used(self) -> int:
        return int(np.count_nonzero(self.counts))

    @property
    def entropy(self) -> float:
        """Bits per token."""
        shares = self.counts[self.counts > 0] / max(1, self.tokens)
        return float(abs((shares * np.log2(shares)).sum()))

    def figures(self) -> dict[str, int | float | None]:
        size, tokens = len(self.counts), self.tokens
        return {
            "tokens": tokens,
            "codebook_size": size,
            "codes_used": self.codes_used,
            "utilization": self.codes_used / size,
            "possible_utilization": min(1.0, tokens / size),
            # What a perfectly even codebook would reach, if tokens were drawn independently.
            "even_utilization": -math.expm1(tokens * math.log1p(-1 / size)),
            "perplexity": 2**self.entropy,
            "entropy": self.entropy,
        }
