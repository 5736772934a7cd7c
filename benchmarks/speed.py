"""f8 beside a VQGAN-sized peer, on whatever device there is, in one run.

python benchmarks/speed.py [FOLDER of 768x512 photos] [--only PART …]
"""

import numpy as np
import torch
from common import mosaic, random_crops, run_parts, seconds, table
from diffusers import VQModel

import vqtok
from vqtok.models.autoencoder import to_unit_range
from vqtok.models.probe import choose_device
from vqtok.stats.quality import mse, psnr

MODELS = ("f8-v2", "f8-v1")


@torch.no_grad()
def peer(images, folder):
    """A CPU gets one photo at a time in fp32. A GPU gets batches of 256×256, the peer's in bf16."""
    tokenizers = {
        f"`{name}`, {precision}": vqtok.load(name, precision=precision)
        for name in MODELS
        for precision in ("auto", "fp32", "bf16")
    }
    device = choose_device()
    dtype, on_gpu = (torch.bfloat16, True) if device.type == "cuda" else (torch.float32, False)
    model = VQModel(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 256, 512),
        layers_per_block=2,
        latent_channels=4,
        num_vq_embeddings=16384,
    )
    torch.nn.Module.to(model.eval(), device, dtype)
    batch = np.stack(list(random_crops(images, 512, 256, 256))) if on_gpu else images[0][None]
    batch = torch.from_numpy(batch).to(device)
    pixels = to_unit_range(batch[:64]).to(dtype).contiguous()
    shape = (len(pixels), pixels.shape[2] // 8, pixels.shape[3] // 8, 4)
    indices = torch.randint(16384, (np.prod(shape[:3]),), device=device)

    def peer_encode():
        return model.quantize(model.encode(pixels).latents)[2][2]

    def peer_decode():
        codes = model.quantize.get_codebook_entry(indices, shape)
        return model.decode(codes, force_not_quantize=True).sample

    def ours(tokenizer):
        if on_gpu:
            channels_first = batch.permute(0, 3, 1, 2)
            grids = tokenizer.encode_batch(channels_first)
            calls = (
                lambda: tokenizer.encode_batch(channels_first),
                lambda: tokenizer.decode_batch(grids),
            )
            return [seconds(call) / len(batch) for call in calls]
        tokens = [tokenizer.encode(image) for image in images]
        calls = (
            lambda: [tokenizer.encode(image) for image in images],
            lambda: [tokenizer.decode(t) for t in tokens],
        )
        return [seconds(call, 3) / len(images) for call in calls]

    times = {name: ours(tokenizer) for name, tokenizer in tokenizers.items()}
    theirs = [seconds(f, 3) / len(pixels) for f in (peer_encode, peer_decode)]
    times[f"`VQModel`, {'bf16' if on_gpu else 'fp32'}"] = theirs
    if not on_gpu:
        torch.nn.Module.to(model, torch.bfloat16)
        pixels = pixels.bfloat16()
        times["`VQModel`, bf16"] = [seconds(f, 1) for f in (peer_encode, peer_decode)]
    rows = []
    for name, own in times.items():
        cells = [f"{1 / t:,.0f} a second" if on_gpu else f"{1000 * t:,.0f} ms" for t in own]
        ratios = [f"{slow / fast:,.1f}×" for slow, fast in zip(theirs, own, strict=True)]
        rows.append([name, cells[0], ratios[0], cells[1], ratios[1]])
    return table(["Model", "Encode", "Ratio", "Decode", "Ratio"], rows)


@torch.no_grad()
def search(images, folder):
    """On the CPU."""
    import faiss
    from vector_quantize_pytorch import VectorQuantize

    faiss.omp_set_num_threads(torch.get_num_threads())
    network = vqtok.load("f8", "cpu").network
    latents = network.encoder(to_unit_range(torch.from_numpy(images[0][None]))).flatten(0, 2)
    size, dim = network.quantizer.codebook.shape
    index = faiss.IndexFlatL2(dim)
    index.add(network.quantizer.codebook.numpy())
    library = VectorQuantize(dim, size).eval()
    library.codebook = network.quantizer.codebook.clone()
    times = {
        "vqtok": seconds(lambda: network.quantizer.indices_of(latents), 15),
        "faiss `IndexFlatL2`": seconds(lambda: index.search(latents.numpy(), 1), 15),
        "vector-quantize-pytorch": seconds(lambda: library(latents[None]), 3),
    }
    rows = [[name, f"{1000 * t:,.0f}", f"{t / times['vqtok']:.1f}×"] for name, t in times.items()]
    return table(["Search", "ms", "Against vqtok"], rows)


def bf16(images, folder):
    """What bf16 changes, against fp32, at each model's default realism."""
    rows = []
    for name in (model.name for model in vqtok.bundled_models()):
        exact, fast = (vqtok.load(name, "cpu", precision=p) for p in ("fp32", "bf16"))
        levels, changed, figures = 0, [], []
        for image in images:
            tokens, other = exact.encode(image), fast.encode(image)
            a, b, c = map(np.array, (exact.decode(tokens), fast.decode(tokens), fast.decode(other)))
            levels = max(levels, abs(a.astype(int) - b).max())
            changed.append((tokens.grid != other.grid).mean())
            figures.append([psnr(mse(image, picture)) for picture in (a, b, c)])
        decoding, encoding = (f"{gain:+.3f} dB" for gain in np.diff(np.mean(figures, 0)))
        rows.append([f"`{name}`", levels, decoding, f"{np.mean(changed):.1%}", encoding])
    header = ["Model", "Decoding: most levels apart", "PSNR", "Encoding: tokens changed", "PSNR"]
    return table(header, rows)


def plain(images, folder):
    """f8-v2 on a CPU whose torch has no oneDNN, as on Apple silicon."""
    tokenizer, rows = vqtok.load("f8-v2", "cpu", precision="fp32"), []
    small = np.stack(list(random_crops(images, 256, 32, 32)))
    tokens = tokenizer.encode(images[0])
    for has_onednn in (True, False):
        torch.backends.mkldnn.enabled = has_onednn
        calls = (
            lambda: tokenizer.encode(images[0]),
            lambda: tokenizer.encode_pixels(small),
            lambda: tokenizer.decode(tokens),
        )
        rows.append(
            ["On" if has_onednn else "Off", *(f"{1000 * seconds(f):.0f} ms" for f in calls)]
        )
    torch.backends.mkldnn.enabled = True
    return table(["oneDNN", "Encode a photo", "Encode 256 of 32×32", "Decode a photo"], rows)


def stats(images, folder):
    """`measure` on an array, loading of the model included, against a round trip in memory."""
    rows = []
    for label, pixels in {
        "1,000 of 32×32": np.stack(list(random_crops(images, 1000, 32, 32))),
        "One of 5 MP": mosaic(images, 2592, 1944)[None],
    }.items():
        np.save(path := folder / "pixels.npy", pixels)
        for name in MODELS:
            tokenizer = vqtok.load(name)
            trip = seconds(lambda t=tokenizer, x=pixels: t.round_trip(x), 3)
            whole = seconds(lambda n=name, p=path: vqtok.measure(p, models=n).figures(), 3)
            rows.append([label, f"`{name}`", f"{trip:.2f}", f"{whole:.2f}", f"{whole / trip:.2f}×"])
    return table(["Images", "Model", "Round trip, s", "`stats`, s", "Ratio"], rows)


if __name__ == "__main__":
    run_parts(__doc__, peer, search, bf16, plain, stats)
