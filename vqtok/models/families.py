"""The public families of VQGANs: what their files do not say, and how to tell them apart."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from vqtok.images.options import Filter
from vqtok.models.config import Score

WeightSet = Literal["ema", "plain"]


class Family(NamedTuple):
    mark: str  # a pattern that one of its keys matches, and no key of an earlier family
    score: Score = "euclidean"
    pixel_range: tuple[Literal[-1, 0], Literal[1]] = (-1, 1)
    filter: Filter | None = None  # what its users resize with
    weights: WeightSet = "plain"  # where a file has both
    numbers_from_coarse: bool = False  # whether its decoder's level 0 runs first
    has_biases: bool = True  # in its blocks and its first convolution


_LLAMAGEN, _DIFFUSERS, _TAMING = r"\.conv_blocks\.", r"\.down_blocks\.", r"\.mid\.block_1\."
FAMILIES = {
    "llamagen": Family(_LLAMAGEN, "cosine", filter="adm", numbers_from_coarse=True),
    "janus": Family(_LLAMAGEN, "cosine", filter="bicubic", numbers_from_coarse=True),
    "diffusers": Family(_DIFFUSERS, numbers_from_coarse=True),
    "amused": Family(_DIFFUSERS, pixel_range=(0, 1), filter="bilinear", numbers_from_coarse=True),
    "maskgit": Family(r"\.upsample_conv\.", pixel_range=(0, 1), filter="adm", has_biases=False),
    "open-magvit2": Family(
        r"\.adaptive\.", "low bits", filter="bilinear", weights="ema", has_biases=False
    ),
    "showo": Family(r"^encoder\.quant_conv\.", "high bits", filter="bicubic"),
    "taming": Family(_TAMING, filter="bilinear"),
    "ldm": Family(_TAMING),
    "chameleon": Family(_TAMING, filter="lanczos"),
    "ibq": Family(_TAMING, "dot", filter="bilinear", weights="ema"),
}
# Where Janus keeps its tokenizer, in its own files and in those of transformers.
JANUS_PREFIX, TRANSFORMERS_PREFIX = "gen_vision_model.", "vqmodel."


def candidates(keys: Collection[str], prefix: str) -> list[str]:
    """The families that a file with these keys, under this prefix, could be of."""
    if prefix.endswith((JANUS_PREFIX, TRANSFORMERS_PREFIX)):
        return ["janus"]
    for family in FAMILIES.values():
        if any(re.search(family.mark, key) for key in keys):
            return [name for name, other in FAMILIES.items() if other.mark == family.mark]
    return []
