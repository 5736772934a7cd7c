"""Every way in and out: the reader, each kind of source, and what is done with a pack.

python benchmarks/throughput.py [FOLDER of photos] [--only PART …]
"""

import io
import itertools
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import mean, median

import torch
from common import jpeg, mosaic, random_crops, run_parts, seconds, table, write_source
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

import vqtok
from vqtok.devices import usable_cores
from vqtok.models.autoencoder import Autoencoder
from vqtok.models.config import ModelConfig
from vqtok.models.file import StoredModel

SOURCES = {
    "Folder": "",
    "Tars": ".tar",
    "Parquet": ".parquet",
    "Zip": ".zip",
    "Gzipped tar": ".tgz",
}
COUNT = max(10_000, 2000 * usable_cores())


def jpegs(images):
    return [jpeg(crop) for crop in random_crops(images, 200, 500, 375)]


class Subsampler(vqtok.Tokenizer):
    """It gets every batch as a network does, and makes each token from one pixel."""

    def encode_batch(self, pixels):
        return pixels[:, 0, :: self.stride, :: self.stride].long() % self.codebook_size


def smallest_model(name):
    """One convolution to one channel. On a CPU even that takes a tenth as long as reading."""
    sides = {"widths": (1,), "blocks": (0,)}
    shape = {f"{s}_{key}": value for s in ("encoder", "decoder") for key, value in sides.items()}
    config = ModelConfig(
        stride=16, codebook_size=3, latent_dim=1, quantizer="fsq", levels=(3,), **shape
    )
    weights = Autoencoder(config, generator=torch.Generator()).weights()
    return StoredModel.of(name, config, weights)


def packing_seconds(source, folder, **options):
    output, options = tempfile.mkdtemp(dir=folder), options | {"pack": True, "size": 256}
    return seconds(lambda: vqtok.encode_files(source, output, **options), 1, warm_up=False)


def reader(images, folder):
    data = jpeg(mosaic(images, 4000, 3000))

    def pillow():
        image = Image.open(io.BytesIO(data))
        image.draft("RGB", (512, 512))  # the decoder then scales it down, as vqtok's does
        return ImageOps.fit(image, (256, 256), Image.Resampling.LANCZOS)

    ours, theirs = seconds(lambda: vqtok.read_image(data, size=256)), seconds(pillow)
    return (
        f"A 12 MP JPEG to 256×256: {1000 * ours:.0f} ms; Pillow's draft and resize: "
        f"{1000 * theirs:.0f} ms; ratio {theirs / ours:.1f}\n"
    )


def reading_rate(paths):
    """Each picture is dropped at once: keeping them would fault in memory, and flatter a job."""
    return len(paths) / seconds(lambda: [vqtok.read_image(p, size=256).size for p in paths], 1)


def feeding(images, folder):
    """500×375 JPEGs to a pack at 256, against the cores times one core's `read_image`.

    A shared host's speed drifts, so reading is timed right before and after each job.
    """
    files, rows, alone = jpegs(images), [], []
    stand_ins = [Subsampler(smallest_model("subsampler"))]
    if not torch.cuda.is_available():
        stand_ins.append(vqtok.Tokenizer.of(smallest_model("convolution")))
    paths = sorted(write_source(folder / "few", files, len(files)).iterdir()) * 2

    def add_row(kind, source, count, tokenizer):
        tokenizer.decode(tokenizer.encode(files[0]))
        os.sync()  # or the kernel would be writing the source out meanwhile
        alone.append(reading_rate(paths))
        rates, shares = [], []
        for _ in range(3):
            rates.append(count / packing_seconds(source, folder, model=tokenizer))
            alone.append(reading_rate(paths))
            shares.append(rates[-1] / mean(alone[-2:]) / usable_cores())
        spread = f"{median(shares):.1%} ({min(shares):.0%} to {max(shares):.0%})"
        rows.append([kind, f"`{tokenizer.name}`", f"{median(rates):,.0f}", spread])

    for kind, suffix in SOURCES.items():
        count = min(COUNT, 5000) if suffix == ".tgz" else COUNT  # it is slow to make
        source = folder / f"source{suffix}"
        if suffix == ".tar":  # in shards, as data sets come
            (source := folder / "shards").mkdir()
            for number in range(count // 2000):
                write_source(source / f"{number:02}.tar", files, 2000)
        else:
            write_source(source, files, count)
        for tokenizer in stand_ins:
            add_row(kind, source, count, tokenizer)
    if not torch.cuda.is_available():
        source, count = write_source(folder / "some", files, 1000), 1000
    else:
        source, count = folder / "source", COUNT
    for name in ("f8-v2", "f8-v1"):
        add_row("Folder", source, count, vqtok.load(name))
    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as pool:
        together = sum(pool.map(reading_rate, [paths] * usable_cores()))
    header = ["Source", "Network", "Pictures a second", "Of the cores' reading rate"]
    rates = f"One core reads {median(alone):,.0f} a second, and all cores at once {together:,.0f}."
    return f"{rates}\n\n{table(header, rows)}"


def sample(images, folder):
    """What the default sample for PSNR adds to a job, as its share of the job."""
    source, rows = write_source(folder / "source", jpegs(images), 1000), []
    for name in ("f4-v2", "f8-v2", "f16-v2", "f8-v1"):
        tokenizer, spent, counts = vqtok.load(name), [], []
        decode = tokenizer.decode_grids

        def timed(grids, *size, decode=decode, spent=spent, counts=counts):
            began, pixels = time.perf_counter(), decode(grids, *size)
            threads = torch.get_num_threads()  # an inference thread has fewer
            spent.append((time.perf_counter() - began) * threads)
            counts.append(len(grids))
            return pixels

        tokenizer.decode_grids = timed
        whole = packing_seconds(source, folder, model=tokenizer) * torch.get_num_threads()
        rows.append([f"`{name}`", sum(counts), f"{sum(spent) / whole:.1%}"])
    return table(["Model", "Pictures measured, of 1,000", "Share of the job"], rows)


def packs(images, folder):
    """On 2,000 pictures at 256×256, with f8."""
    count, pack = 2000, folder / "pack"
    source = write_source(folder / "source", jpegs(images), count)
    for output, options in ((pack, {"pack": True}), (folder / "files", {})):
        vqtok.encode_files(source, output, size=256, **options)
    dataset, tokenizer, outputs = vqtok.TokenDataset(pack), vqtok.load(), itertools.count()

    def load(workers):
        epochs = torch.utils.data.ConcatDataset([dataset] * 10)
        return sum(1 for _ in DataLoader(epochs, 64, shuffle=True, num_workers=workers))

    def rerun(output):
        return vqtok.encode_files(source, output, model=tokenizer, size=256)

    readers = {
        "`TokenDataset`, shuffled, in the main process": (10 * count, lambda: load(0)),
        "… with two workers": (10 * count, lambda: load(2)),
        "A rerun of a token folder with nothing to do": (count, lambda: rerun(folder / "files")),
        "`stats` of a pack": (count, lambda: vqtok.measure(pack)),
        "`export` to parquet": (
            count,
            lambda: vqtok.export(pack, folder / "a.parquet", force=True),
        ),
        "`decode` of a pack to PNG": (
            300,
            lambda: vqtok.decode_files(
                pack, folder / str(next(outputs)), model=tokenizer, limit=300
            ),
        ),
    }
    rows = [[name, f"{n / seconds(call, 1):,.0f}"] for name, (n, call) in readers.items()]
    return table(["Reader", "Pictures a second"], rows)


if __name__ == "__main__":
    run_parts(__doc__, reader, feeding, sample, packs)
