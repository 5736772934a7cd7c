"""Huge images, many images, start-up time, and how stable tokens are. Linux only.

python benchmarks/scale.py [FOLDER of photos] [--only huge|many|startup|stability]
"""

import subprocess
import sys

import numpy as np
import torch
from common import command, jpeg, mosaic, random_crops, run_parts, seconds, table, write_source

import vqtok


def huge(images, folder):
    rows = []
    for side in (5000, 10000):
        (folder / f"{side}.jpg").write_bytes(jpeg(mosaic(images, side, side)))
        for verb, suffix in (("encode", "jpg"), ("decode", "npy"), ("stats", "jpg")):
            if verb == "stats" and side > 5000:  # it is the two others together
                continue
            time, peak = command(verb, folder / f"{side}.{suffix}")
            rows.append([f"`{verb}`", side**2 // 10**6, f"{time:.1f}", f"{peak:,.0f}"])
    return table(["Command", "Megapixels", "Seconds", "Peak MiB"], sorted(rows))


def many(images, folder):
    files, rows = [jpeg(crop) for crop in random_crops(images, 500, 32, 32)], []
    for count in (10_000, 100_000):
        for kind, suffix in (("Folder", ""), ("Parquet", ".parquet")):
            source = write_source(folder / f"{count}{suffix}", files, count)
            for name, options in (("Pack", ["--pack"]), ("Files", []))[: 1 if suffix else 2]:
                output = folder / f"{kind}{name}{count}"
                time, peak = command("encode", source, "-o", output, *options)
                rows.append([kind, name, f"{count:,}", f"{time / count * 1e3:.2f}", f"{peak:,.0f}"])
    return table(["Input", "Output", "Images", "ms an image", "Peak MiB"], sorted(rows))


def startup(images, folder):
    ours, theirs = (
        seconds(lambda line=line: subprocess.run([sys.executable, *line], capture_output=True), 7)
        for line in (["-m", "vqtok", "--help"], ["-c", "import torch"])
    )
    return f"--help: {ours:.2f} s; import torch: {theirs:.2f} s; ratio {ours / theirs:.2f}\n"


def stability(images, folder):
    batch = np.stack([x if x.shape == images[0].shape else x.transpose(1, 0, 2) for x in images])
    height, width = batch.shape[1:3]
    threads, rows = torch.get_num_threads(), []
    reference = vqtok.load("f8", "cpu", precision="fp32")
    grids = reference.encode_pixels(batch)
    pictures = reference.decode_grids(grids, width, height).astype(np.int16)
    for change, settings in {
        "tiles of 256": {"tile_size": 256},
        "batches of 8": {"batch_pixels": 8 * width * height},
        "one thread": {},
    }.items():
        tokenizer = vqtok.load("f8", "cpu", precision="fp32")
        vars(tokenizer).update(settings)
        torch.set_num_threads(threads if settings else 1)
        changed = (tokenizer.encode_pixels(batch) != grids).sum()
        levels = np.abs(tokenizer.decode_grids(grids, width, height) - pictures).max()
        rows.append([change, f"{changed} of {grids.size:,}", levels])
    torch.set_num_threads(threads)
    return table(["Change", "Tokens that differ", "Largest pixel difference"], rows)


if __name__ == "__main__":
    run_parts(__doc__, startup, stability, huge, many)
