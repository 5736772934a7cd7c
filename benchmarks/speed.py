"""f8 against a VQGAN-sized model, and its search against two libraries, in one run.

python benchmarks/speed.py [FOLDER of 768x512 photos]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import faiss
import numpy as np
import torch
from common import machine, photos, table
from diffusers import VQModel
from PIL import Image
from vector_quantize_pytorch import VectorQuantize

import vqtok
from vqtok.images.write import write_picture
from vqtok.models.autoencoder import to_unit_range

FOLDER_IMAGES = 240


def milliseconds(function, items, repeats=5):
    """Per item: the median of several passes, after a warm-up."""
    function(items[0])
    passes = []
    for _ in range(repeats):
        start = time.perf_counter()
        for item in items:
            function(item)
        passes.append((time.perf_counter() - start) * 1000 / len(items))
    return statistics.median(passes)


def against_vqmodel(tokenizer, images):
    peer = VQModel(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 256, 512),
        layers_per_block=2,
        latent_channels=4,
        num_vq_embeddings=16384,
    ).eval()
    pixels = to_unit_range(torch.from_numpy(images[0][None])).contiguous()
    shape = (1, pixels.shape[2] // 8, pixels.shape[3] // 8, 4)

    def peer_encode(x):
        return peer.quantize(peer.encode(x).latents)[2][2]

    def peer_decode(indices):
        codes = peer.quantize.get_codebook_entry(indices, shape)
        return peer.decode(codes, force_not_quantize=True).sample

    indices = torch.randint(16384, (shape[1] * shape[2],))
    tokens = [tokenizer.encode(image) for image in images]
    rows = []
    for name, ours, items, theirs, item in (
        ("Encode", tokenizer.encode, images, peer_encode, pixels),
        ("Decode", tokenizer.decode, tokens, peer_decode, indices),
    ):
        fast, slow = milliseconds(ours, items), milliseconds(theirs, [item], 3)
        rows.append([name, f"{fast:.1f}", f"{slow:,.0f}", f"{slow / fast:.0f}×"])
    sizes = [
        sum(p.numel() for p in model.parameters()) / 1e6 for model in (tokenizer.network, peer)
    ]
    return table(
        ["", f"f8 ({sizes[0]:.1f} M), ms", f"VQModel ({sizes[1]:.0f} M), ms", "Ratio"], rows
    )


def search(tokenizer, latents):
    quantizer = tokenizer.network.quantizer
    size, dim = quantizer.codebook.shape
    index = faiss.IndexFlatL2(dim)
    index.add(quantizer.codebook.numpy())
    library = VectorQuantize(dim, size).eval()
    library.codebook = quantizer.codebook.clone()
    ours = milliseconds(quantizer.indices_of, latents)
    times = {
        "vqtok": ours,
        "faiss `IndexFlatL2`": milliseconds(lambda z: index.search(z.numpy(), 1), latents),
        "vector-quantize-pytorch": milliseconds(lambda z: library(z[None]), latents[:2], 3),
    }
    rows = [[name, f"{ms:,.1f}", f"{ms / ours:.1f}×"] for name, ms in times.items()]
    return table(["Search", "ms", "Against vqtok"], rows)


def breakdown(tokenizer, images, latents, folder):
    network, tokens = tokenizer.network, [tokenizer.encode(image) for image in images]
    inputs = [to_unit_range(torch.from_numpy(image[None])) for image in images]
    codes = [network.quantizer.codes_of(torch.from_numpy(t.grid[None].astype(int))) for t in tokens]
    decoded = [np.asarray(tokenizer.decode(t)) for t in tokens]
    times = {
        "Reading a JPEG": milliseconds(vqtok.read_image, sorted(folder.glob("*.jpg"))[:24]),
        "Encoder": milliseconds(network.encoder, inputs),
        "Search": milliseconds(network.quantizer.indices_of, latents),
        "Writing tokens": milliseconds(lambda t: t.save(folder / ".t.npy", force=True), tokens),
        "Decoder": milliseconds(network.decoder, codes),
        "Writing a PNG": milliseconds(lambda p: write_picture(folder / ".p.png", p, ""), decoded),
    }
    return table(["Stage", "ms"], [[name, f"{ms:.1f}"] for name, ms in times.items()])


def folder_rate(tokenizer, folder):
    images = [np.array(vqtok.read_image(path)) for path in sorted(folder.glob("*.jpg"))]
    shares = []
    for _ in range(3):
        in_memory = milliseconds(lambda image: tokenizer.encode_pixels(image[None]), images, 1)
        with tempfile.TemporaryDirectory() as output:
            start = time.perf_counter()
            vqtok.encode_files(folder, output, model=tokenizer, metrics=False)
            on_disk = (time.perf_counter() - start) * 1000 / len(images)
        shares.append((in_memory / on_disk, 1000 / on_disk))
    share, rate = sorted(shares)[1]
    return (
        f"{len(images)} JPEGs, no metrics: {rate:.1f} a second, {share:.0%} of the in-memory rate"
    )


@torch.no_grad()
def main(source=None):
    faiss.omp_set_num_threads(torch.get_num_threads())
    tokenizer, images = vqtok.load("f8", "cpu"), photos(source)
    encoder = tokenizer.network.encoder
    latents = [encoder(to_unit_range(torch.from_numpy(x[None]))).flatten(0, 2) for x in images]
    print(machine())
    print(search(tokenizer, latents))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number in range(FOLDER_IMAGES):
            Image.fromarray(images[number % len(images)]).save(
                folder / f"{number:03}.jpg", quality=90
            )
        print(breakdown(tokenizer, images, latents, folder))
        print(folder_rate(tokenizer, folder), end="\n\n", flush=True)
    print(against_vqmodel(tokenizer, images))


if __name__ == "__main__":
    main(*sys.argv[1:])
