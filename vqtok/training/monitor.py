"""The log's entries, and noticing a collapse."""

import math

from vqtok.nn.codebook import PATIENCE
from vqtok.stats.quality import psnr
from vqtok.stats.usage import CodebookUsage
from vqtok.training.recipe import Recipe

Entry = dict[str, float]

_COLLAPSED_SHARE = 0.1
# The first entries are skipped: codes lag behind a new encoder even in a healthy run.
_SETTLING_STEPS = 100


class Monitor:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._tokens = 0
        self._warned = False

    def entry(self, step: int, seconds: float, means: Entry, usage: CodebookUsage) -> Entry:
        """From the means since the last entry, and the codes of those steps on all ranks."""
        self._tokens += usage.tokens
        return {
            "step": step,
            "seconds": seconds,
            **means,
            "psnr": psnr(means["mse"]),
            "norm_ratio": means["code_norm"] / max(means["latent_norm"], math.ulp(1.0)),
            "tokens": usage.tokens,
            "codes_used": usage.codes_used,
            "perplexity": 2**usage.entropy,
        }

    def collapse_warning(self, entry: Entry) -> str | None:
        """Said once a run."""
        size = self.recipe.codebook_size or 0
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
        if recipe.quantizer == "custom":
            return "your quantizer leaves unused codes where no latent comes near them"
        if recipe.levels:
            return "its channels are saturated or unused. Lower `learning_rate`"
        if recipe.quantizer == "simvq":
            return "the codes' one matrix cannot follow the encoder. Try `quantizer='vq'`"
        if recipe.start == "uniform" and not recipe.revival:
            return (
                "a uniform start puts codes far from the latents "
                f"(‖q‖/‖z‖ is {entry['norm_ratio']:.2g}), and unused codes never move. "
                "Try `start='kmeans'` and `revival=True`"
            )
        if not recipe.revival:
            return "the encoder drifted away from codes that nothing revives. Try `revival=True`"
        return "the learning rate is too high, or the images have little variety"
