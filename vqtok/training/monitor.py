"""Averaging steps into log entries, and noticing a collapse."""

import math
from collections import defaultdict

import torch

from vqtok.nn.codebook import PATIENCE
from vqtok.nn.ranks import sum_over_ranks
from vqtok.stats.quality import psnr
from vqtok.stats.usage import CodebookUsage
from vqtok.training.recipe import Recipe
from vqtok.training.step import StepResult

Entry = dict[str, float]

_COLLAPSED_SHARE = 0.1
# The first entries are skipped: codes lag behind a new encoder even in a healthy run.
_SETTLING_STEPS = 100


class Monitor:
    def __init__(self, recipe: Recipe, codebook_size: int, device: torch.device) -> None:
        self.recipe = recipe
        self._counts = torch.zeros(codebook_size, dtype=torch.int64, device=device)
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._steps = self._revived = self._tokens = 0
        self._warned = False

    def add(self, result: StepResult) -> None:
        for name, value in result.figures.items():
            self._sums[name] += value
        self._counts += torch.bincount(result.indices.flatten(), minlength=len(self._counts))
        self._revived += result.revived
        self._steps += 1

    def entry(self, step: int, seconds: float) -> Entry:
        """Means since the last entry, with code counts pooled over those steps and all ranks."""
        means = {name: total / self._steps for name, total in self._sums.items()}
        usage = CodebookUsage(len(self._counts))
        usage.counts += sum_over_ranks(self._counts).cpu().numpy()
        entry = {
            "step": step,
            "seconds": seconds,
            **means,
            "psnr": psnr(means["mse"]),
            "norm_ratio": means["code_norm"] / max(means["latent_norm"], math.ulp(1.0)),
            "tokens": usage.tokens,
            "codes_used": usage.codes_used,
            "perplexity": 2**usage.entropy,
            "revived": self._revived,
        }
        self._tokens += usage.tokens
        self._sums.clear()
        self._counts.zero_()
        self._steps = self._revived = 0
        return entry

    def collapse_warning(self, entry: Entry) -> str | None:
        """Said once a run."""
        size = len(self._counts)
        healthy = entry["codes_used"] >= _COLLAPSED_SHARE * min(size, entry["tokens"] / 2)
        # Revival first acts after PATIENCE × K tokens, and then needs a while.
        reviving = self.recipe.revival and self._tokens < 2 * PATIENCE * size
        settling = reviving or entry["step"] < _SETTLING_STEPS
        if healthy or settling or self._warned or self.recipe.decoder_only:
            return None
        self._warned = True
        return (
            f"The codebook has collapsed: {entry['codes_used']:,} of {size:,} codes in use at "
            f"step {entry['step']:,}. Likely cause: {self._cause(entry)}."
        )

    def _cause(self, entry: Entry) -> str:
        recipe = self.recipe
        if recipe.quantizer == "fsq":
            return "FSQ's channels are saturated or unused. Lower --learning-rate"
        if recipe.start == "uniform" and not recipe.revival:
            return (
                "a uniform start puts codes far from the latents "
                f"(‖q‖/‖z‖ is {entry['norm_ratio']:.2g}), and unused codes never move. "
                "Try --start kmeans --revival"
            )
        if not recipe.revival:
            return "the encoder drifted away from codes that nothing revives. Try --revival"
        return "the learning rate is too high, or the images have little variety"
