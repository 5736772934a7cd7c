"""Huge images, many images, start-up time, and how stable tokens are. Linux only.

python benchmarks/scale.py [FOLDER of photos] [--only huge|many|startup|stability]
"""

import argparse
import io
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import machine, photos, table
from PIL import Image

import vqtok

# The child reports its own peak: rusage would count the parent's memory from before the exec.
MEASURED = """
import atexit
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
from vqtok.cli import main
main()
"""


def run(*arguments):
    """Seconds and peak MiB of one whole command."""
    start = time.perf_counter()
    line = [sys.executable, "-c", MEASURED, *map(str, arguments), "--quiet"]
    peak = int(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout) / 1024
    return time.perf_counter() - start, peak


def huge(images, folder):
    rows = []
    for side in (5000, 10000):
        height, width, _ = images[0].shape
        mosaic = np.tile(images[0], (side // height + 1, side // width + 1, 1))[:side, :side]
        Image.fromarray(mosaic).save(folder / f"{side}.jpg", quality=90)
        megapixels = side**2 / 1e6
        for name, *arguments in (
            ("`encode --no-metrics`", "encode", folder / f"{side}.jpg", "--no-metrics"),
            ("`encode`", "encode", folder / f"{side}.jpg", "--force"),
            ("`decode`", "decode", folder / f"{side}.npy"),
            ("`stats`", "stats", folder / f"{side}.jpg"),
        ):
            seconds, peak = run(*arguments)
            figures = f"{seconds:.1f}", f"{seconds / megapixels:.2f}", f"{peak:,.0f}"
            rows.append([name, f"{megapixels:.0f}", *figures])
    return table(
        ["Command", "Megapixels", "Seconds", "s/MP", "Peak MiB"],
        sorted(rows, key=lambda row: row[0]),
    )


def many(images, folder):
    rng, samples = np.random.default_rng(0), []
    for number in range(500):
        top, left = rng.integers(400, size=2)
        file = io.BytesIO()
        crop = images[number % len(images)][top : top + 32, left : left + 32]
        Image.fromarray(crop).save(file, "JPEG")
        samples.append(file.getvalue())
    (folder / "in").mkdir()
    rows = []
    for first, count in ((0, 10_000), (10_000, 100_000)):
        for number in range(first, count):
            (folder / "in" / f"{number:06}.jpg").write_bytes(samples[number % len(samples)])
        for name, options in (("Files", ()), ("Pack", ("--pack",))):
            seconds, peak = run("encode", folder / "in", "-o", folder / f"{name}{count}", *options)
            rows.append([name, f"{count:,}", f"{seconds / count * 1000:.2f}", f"{peak:,.0f}"])
    return table(["Output", "Images", "ms an image", "Peak MiB"], sorted(rows))


def startup(images, folder):
    def seconds(*arguments):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start

    ours = statistics.median(seconds("-m", "vqtok", "--help") for _ in range(7))
    theirs = statistics.median(seconds("-c", "import torch") for _ in range(7))
    return f"--help: {ours:.2f} s; import torch: {theirs:.2f} s; ratio {ours / theirs:.2f}\n"


def stability(images, folder):
    batch = np.stack([x if x.shape == images[0].shape else x.transpose(1, 0, 2) for x in images])
    height, width = batch.shape[1:3]
    threads, rows = torch.get_num_threads(), []
    for model in ("f4", "f8", "f16"):
        reference = vqtok.load(model, "cpu")
        grids = reference.encode_pixels(batch)
        pictures = reference.decode_grids(grids, width, height).astype(np.int16)
        for change, settings in {
            "tiles of 256": {"tile_size": 256},
            "tiles of 64": {"tile_size": 64, "pass_pixels": 1},
            "batches of 8": {"pass_pixels": 8 * width * height},
            "one thread": {},
        }.items():
            tokenizer = vqtok.load(model, "cpu")
            vars(tokenizer).update(settings)
            torch.set_num_threads(threads if settings else 1)
            changed = (tokenizer.encode_pixels(batch) != grids).sum()
            levels = np.abs(tokenizer.decode_grids(grids, width, height) - pictures).max()
            rows.append([model, change, f"{changed} of {grids.size:,}", levels])
        torch.set_num_threads(threads)
    return table(["Model", "Change", "Tokens that differ", "Largest pixel difference"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (startup, stability, huge, many)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    print(machine())
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            print(parts[name](photos(arguments.folder), Path(scratch)), flush=True)
