"""A LlamaGen-shaped VQGAN: vqtok's jobs against a plain diffusers loop on the same weights.

    python benchmarks/public.py PHOTOS [--images 64] [--device cpu]

Both sides read 256 px PNGs and write a file for each, and both load their model within the time.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from diffusers import VQModel
from PIL import Image

import vqtok

SIDE, BATCH = 256, 8
SHAPE = {
    "block_out_channels": (128, 128, 256, 256, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4 + ("AttnDownEncoderBlock2D",),
    "up_block_types": ("AttnUpDecoderBlock2D",) + ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
    "latent_channels": 256,
    "vq_embed_dim": 8,
    "num_vq_embeddings": 16384,
}


@torch.no_grad()
def diffusers_encode(model_folder: Path, pictures: Path, output: Path, device: str) -> None:
    model, files = VQModel.from_pretrained(model_folder).to(device), sorted(pictures.iterdir())
    output.mkdir()
    for start in range(0, len(files), BATCH):
        batch = files[start : start + BATCH]
        pixels = torch.from_numpy(np.stack([Image.open(file) for file in batch])).to(device)
        latents = model.encode(pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1).latents
        grids = model.quantize(latents)[2][2].view(len(batch), *latents.shape[2:])
        for file, grid in zip(batch, grids.cpu().numpy(), strict=True):
            np.save(output / file.stem, grid)


@torch.no_grad()
def diffusers_decode(model_folder: Path, tokens: Path, output: Path, device: str) -> None:
    model, files = VQModel.from_pretrained(model_folder).to(device), sorted(tokens.iterdir())
    output.mkdir()
    for start in range(0, len(files), BATCH):
        batch = files[start : start + BATCH]
        grids = torch.from_numpy(np.stack([np.load(file) for file in batch])).to(device)
        codes = model.quantize.embedding(grids).permute(0, 3, 1, 2).contiguous()
        pixels = model.decode(codes, force_not_quantize=True).sample.permute(0, 2, 3, 1)
        levels = ((pixels + 1) * 127.5).round().clamp(0, 255).byte().cpu().numpy()
        for file, picture in zip(batch, levels, strict=True):
            Image.fromarray(picture).save(output / f"{file.stem}.png")


def seconds(job: Callable[..., object], *arguments: object, **options: object) -> float:
    began = time.perf_counter()
    job(*arguments, **options)
    return time.perf_counter() - began


def main(photos: Path, count: int, device: str, folder: Path) -> None:
    torch.manual_seed(0)
    network, model, pictures = VQModel(**SHAPE), folder / "model.safetensors", folder / "pictures"
    torch.nn.init.normal_(network.quantize.embedding.weight, std=0.3)
    network.save_pretrained(saved := folder / "diffusers")
    del network
    vqtok.import_model(saved, model, family="diffusers")
    pictures.mkdir()
    files = sorted(path for path in photos.rglob("*") if path.suffix in (".jpg", ".png"))
    for number, file in enumerate(islice(cycle(files), count)):
        vqtok.read_image(file, size=SIDE).save(pictures / f"{number:05}.png")

    def stored(name: str, suffix: str) -> np.ndarray:
        read = np.load if suffix == "npy" else Image.open
        return np.stack([read(file) for file in sorted((folder / name).glob(f"*.{suffix}"))])

    plain = seconds(diffusers_encode, saved, pictures, folder / "tokens", device)
    print(f"encode, diffusers: {count / plain:.2f} images/s")
    for precision in ("fp32", "bf16"):
        options = {"model": model, "precision": precision, "device": device}
        ours = seconds(vqtok.encode_files, pictures, folder / precision, **options)
        same = (stored(precision, "npy") == stored("tokens", "npy")).mean()
        print(f"encode, {precision}: {count / ours:.2f} images/s, {plain / ours:.2f}x", end="")
        print(f", {same:.3%} of tokens the same")
    plain = seconds(diffusers_decode, saved, folder / "tokens", folder / "decoded", device)
    print(f"decode, diffusers: {count / plain:.2f} images/s")
    for precision in ("fp32", "bf16"):
        options = {"model": model, "precision": precision, "device": device}
        ours = seconds(vqtok.decode_files, folder / "tokens", folder / f"to-{precision}", **options)
        gap = abs(stored(f"to-{precision}", "png").astype(int) - stored("decoded", "png"))
        print(f"decode, {precision}: {count / ours:.2f} images/s, {plain / ours:.2f}x", end="")
        print(f", {gap.mean():.2f} levels apart on average, {gap.max()} at most")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.photos, given.images, given.device, Path(scratch))
