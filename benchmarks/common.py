"""What the benchmarks share."""

import argparse
import io
import os
import platform
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import vqtok
from vqtok.images.opening import IMAGE_SUFFIXES

ROOT = Path(__file__).parent.parent


def photos(folder=None):
    """The images of a folder as arrays; with none, the example photo at 768x512."""
    if folder is None:
        return [np.array(vqtok.read_image(ROOT / "examples" / "coffee.jpg").resize((768, 512)))]
    paths = sorted(p for p in Path(folder).iterdir() if p.suffix.lower() in IMAGE_SUFFIXES)
    return [np.array(vqtok.read_image(path)) for path in paths]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def machine():
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads{gpu}, "
        f"torch {torch.__version__}\n"
    )


def seconds(function, repeats=5, warm_up=True):
    """The median of several calls."""
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


# The child reports its own peak: rusage would count the parent's memory from before the exec.
MEASURED = """
import atexit
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
from vqtok.cli import main
main()
"""


def command(*arguments):
    """Seconds and peak MiB of one whole command's main process. Linux only."""
    start = time.perf_counter()
    line = [sys.executable, "-c", MEASURED, *map(str, arguments), "--quiet"]
    peak = int(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout) / 1024
    return time.perf_counter() - start, peak


def mosaic(images, width, height):
    """A large picture with a photo's detail throughout."""
    tiles = [image for image in images if image.shape == images[0].shape]
    rows, columns = height // len(tiles[0]) + 1, width // tiles[0].shape[1] + 1
    strips = [
        np.hstack([tiles[(row * columns + n) % len(tiles)] for n in range(columns)])
        for row in range(rows)
    ]
    return np.ascontiguousarray(np.vstack(strips)[:height, :width])


def random_crops(images, count, width, height):
    rng = np.random.default_rng(0)
    for number in range(count):
        image = images[number % len(images)]
        top, left = rng.integers(np.array(image.shape[:2]) - (height, width) + 1)
        yield image[top : top + height, left : left + width]


def jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()


def write_source(path, files, count):
    """`count` JPEGs, `files` over and over, as the kind of source that `path` names."""
    members = ((f"{number:06}.jpg", files[number % len(files)]) for number in range(count))
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pa.table({"image": [{"bytes": data, "path": name} for name, data in members]})
        pq.write_table(table, path, row_group_size=1000, use_dictionary=False)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members:
                archive.writestr(name, data)
    elif path.suffix:
        options = {"mode": "w:gz", "compresslevel": 1} if path.suffix == ".tgz" else {"mode": "w"}
        with tarfile.open(path, **options) as tar:
            for name, data in members:
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
    else:
        path.mkdir()
        for name, data in members:
            (path / name).write_bytes(data)
    return path


def run_parts(description, *parts):
    """Each part takes the photos and a scratch folder, and returns its text."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", nargs="?", help="photos of about 768x512")
    parser.add_argument("--only", choices=by_name, nargs="+")
    arguments = parser.parse_args()
    print(machine())
    for name in arguments.only or by_name:
        with tempfile.TemporaryDirectory() as scratch:
            print(by_name[name](photos(arguments.folder), Path(scratch)), flush=True)
