"""Packs at scale: parts, reruns, size, opening, and tars on S3. Linux only.

python benchmarks/packs.py [FOLDER of photos] [--only parts|rerun|opening|s3]
"""

import json
import logging
import os
import subprocess
import sys
import tarfile
import time
from io import BytesIO
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from common import command, jpeg, random_crops, run_parts, seconds, table, write_source

import vqtok

LATENCY = 0.05


def bytes_read(function):
    """By this process, so a job must run with no workers."""

    def count():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = count()
    function()
    return count() - before


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def write_tars(folder, files, tars, count):
    """WebDataset shards, each with `count` pictures and their captions."""
    folder.mkdir()
    for shard in range(tars):
        with tarfile.open(folder / f"{shard:04}.tar", "w") as tar:
            for number in range(shard * count, (shard + 1) * count):
                fields = {"jpg": files[number % len(files)], "txt": b"photo %d" % number}
                for field, data in fields.items():
                    member = tarfile.TarInfo(f"{number:09}.{field}")
                    member.size = len(data)
                    tar.addfile(member, BytesIO(data))
    return folder


def parts(images, folder):
    """What the part that reads most, of 8, reads of 4,000 JPEGs of 500×375."""
    files, rows = [jpeg(crop) for crop in random_crops(images, 200, 500, 375)], []
    options = {"model": vqtok.load("f16-v1"), "pack": True, "size": 16, "workers": 0}
    sources = {
        f"{tars} tars": write_tars(folder / str(tars), files, tars, 4000 // tars)
        for tars in (40, 10)
    }
    sources["A folder"] = write_source(folder / "loose", files, 4000)
    for suffix in ("tar", "zip", "parquet"):
        (folder / suffix).mkdir()
        sources[f"One {suffix}"] = write_source(folder / suffix / f"a.{suffix}", files, 4000).parent
    for kind, source in sources.items():
        vqtok.encode_files(source, f"{source}.warm", limit=1, **options)

        def part(number, source=source):
            vqtok.encode_files(source, f"{source}.pack", part=(number, 8), shard_size=20, **options)

        most = max(bytes_read(lambda n=number: part(n)) for number in range(8))
        rows.append([kind, f"{most / size_of(source):.1%}"])
    return table(["Input", "Of its bytes"], rows)


def rerun(images, folder):
    """200,000 captioned JPEGs of 32×32, in 100 tars."""
    files = [jpeg(crop) for crop in random_crops(images, 500, 32, 32)]
    source, pack = write_tars(folder / "tars", files, 100, 2000), folder / "pack"
    line = ("encode", source, "-o", pack, "--pack", "-m", "f16-v1")
    first, again = command(*line)[0], median(command(*line)[0] for _ in range(3))
    read = bytes_read(lambda: vqtok.encode_files(source, pack, pack=True, workers=0))
    dataset = vqtok.TokenDataset(pack)
    payload = sum(2 * s["tokens"].numel() + len(s["name"]) + len(s["caption"]) for s in dataset)
    return (
        f"The first job: {first:.1f} s. A rerun: {again:.2f} s, reading "
        f"{read / size_of(source):.2%} of the tars' bytes.\nA sample costs "
        f"{(size_of(pack) - payload) / len(dataset):.0f} bytes beside its tokens and texts.\n"
    )


OPENING = """
import sys, time, vqtok
def resident(key):
    return int(open("/proc/self/status").read().split(key)[1].split()[0]) / 1024
vqtok.TokenDataset
before, began = resident("VmRSS:"), time.perf_counter()
dataset = vqtok.TokenDataset(sys.argv[1], split="train")
dataset[len(dataset) - 1]
print(f"{time.perf_counter() - began:.2f} s and {resident('VmHWM:') - before:.0f} MiB")
"""


def opening(images, folder):
    """One real shard of 1,000 samples stands for 10,000, by hard links."""
    files, pack = [jpeg(crop) for crop in random_crops(images, 1000, 32, 32)], folder / "pack"
    vqtok.encode_files(write_source(folder / "a.tar", files, 1000), pack, model="f16-v1", pack=True)
    index = json.loads((pack / "vqtok-pack.json").read_text())
    (shard,) = index["shards"]
    index["shards"] = [
        shard | {"file": f"shard-{n:05}-{n:012x}.safetensors"} for n in range(10_000)
    ]
    index["units"] = [
        unit | {"shards": [s]} for unit in index.get("units", ()) for s in index["shards"]
    ]
    for copy in index["shards"]:
        os.link(pack / shard["file"], pack / copy["file"])
    (pack / "vqtok-pack.json").write_text(json.dumps(index))
    line = [sys.executable, "-c", OPENING, pack]
    said = subprocess.run(line, check=True, capture_output=True, text=True).stdout
    return f"Opening the training split of 10 million samples: {said}"


def serve_s3(port):
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = DomainDispatcherApplication(create_backend_app)

    def delayed(*request):
        time.sleep(LATENCY)
        return application(*request)

    server = make_server("127.0.0.1", 0, delayed, threaded=True)
    port.put(server.port)
    server.serve_forever()


def s3(images, folder):
    """4,000 JPEGs of 500×375 in 8 tars, to a pack at 256 with f8-v2. The server runs here too."""
    import s3fs

    context = get_context("spawn")
    server = context.Process(target=serve_s3, args=(port := context.Queue(),), daemon=True)
    server.start()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port.get()}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_EC2_METADATA_DISABLED="true",
    )
    files = [jpeg(crop) for crop in random_crops(images, 200, 500, 375)]
    source, store = write_tars(folder / "tars", files, 8, 500), s3fs.S3FileSystem()
    store.mkdir("bench")
    store.put(f"{source}/", "bench/tars/", recursive=True)
    tokenizer, rates = vqtok.load("f8-v2"), {"disk": [], "s3": []}
    for number in range(2):
        places = {
            "disk": (source, folder / f"{number}"),
            "s3": ("s3://bench/tars", f"s3://bench/{number}"),
        }
        for kind, place in places.items():

            def job(place=place):
                vqtok.encode_files(*place, model=tokenizer, pack=True, size=256)

            rates[kind].append(4000 / seconds(job, 1, warm_up=False))
    server.terminate()
    disk, remote = map(median, rates.values())
    return (
        f"From and to a disk: {disk:.0f} a second. From and to S3, with {1000 * LATENCY:.0f} ms "
        f"added to each request: {remote:.0f}, or {remote / disk:.0%}.\n"
    )


if __name__ == "__main__":
    run_parts(__doc__, parts, rerun, opening, s3)
