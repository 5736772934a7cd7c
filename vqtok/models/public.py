"""The public tokenizers that have names. Each is fetched on first use, and converted once."""

import os
from pathlib import Path
from typing import NamedTuple

from vqtok.models import hub
from vqtok.storage.atomic import write_bytes


class PublicModel(NamedTuple):
    source: str  # on the Hub
    family: str
    stride: int
    codebook_size: int
    licence: str


PUBLIC_MODELS = {
    "llamagen-f16": PublicModel(
        "FoundationVision/LlamaGen/vq_ds16_c2i.pt", "llamagen", 16, 16384, "MIT"
    ),
    "llamagen-f8": PublicModel(
        "FoundationVision/LlamaGen/vq_ds8_c2i.pt", "llamagen", 8, 16384, "MIT"
    ),
    "llamagen-t2i-f16": PublicModel(
        "peizesun/llamagen_t2i/vq_ds16_t2i.pt", "llamagen", 16, 16384, "MIT"
    ),
    "janus-f16": PublicModel(
        "deepseek-ai/Janus-Pro-1B/pytorch_model.bin", "janus", 16, 16384, "DeepSeek"
    ),
    "amused-f16": PublicModel("amused/amused-256/vqvae", "amused", 16, 8192, "OpenRAIL++"),
    "movq-f8": PublicModel(
        "kandinsky-community/kandinsky-2-2-decoder/movq", "diffusers", 8, 16384, "Apache-2.0"
    ),
    "maskgit-f16": PublicModel(
        "fun-research/TiTok/maskgit-vqgan-imagenet-f16-256.bin", "maskgit", 16, 1024, "Apache-2.0"
    ),
    "ibq-f16": PublicModel(
        "TencentARC/IBQ-Tokenizer-16384/imagenet256_16384.ckpt", "ibq", 16, 16384, "Apache-2.0"
    ),
    "open-magvit2-f16": PublicModel(
        "TencentARC/Open-MAGVIT2-Tokenizer-256-resolution/imagenet_256_L.ckpt",
        "open-magvit2",
        16,
        1 << 18,
        "Apache-2.0",
    ),
    "showo-f16": PublicModel("showlab/magvitv2", "showo", 16, 8192, "Apache-2.0"),
}


def cached(name: str) -> Path | None:
    """The file of a public model, if it has been fetched."""
    return path if name in PUBLIC_MODELS and (path := _path_of(name)).is_file() else None


def fetched(name: str) -> Path:
    if path := cached(name):
        return path
    # Not at the top, since they need torch.
    from vqtok.models.checkpoints import read_checkpoint
    from vqtok.models.conversion import convert

    model, path = PUBLIC_MODELS[name], _path_of(name)
    source = f"hf://{model.source}"
    hub.log.warning("Fetching %s once, to %s. Its licence is %s.", name, path.parent, model.licence)
    place, sets, config = read_checkpoint(source)
    write_bytes(
        path, convert(place, name, sets, config, model.family, None).model.to_bytes(), durable=True
    )
    return path


def _path_of(name: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vqtok")
    return Path(os.environ.get("VQTOK_CACHE") or usual, f"{name}.safetensors")
