import io
import json
import subprocess
import sys
import tarfile
import zipfile
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

import vqtok
from vqtok.cli import main
from vqtok.sources import read_ahead
from vqtok.stats.lpips import STAGES, Lpips
from vqtok.storage.records import locate_tensors

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
PHOTO = ROOT / "examples" / "coffee.jpg"
RELEASED = ROOT / "tests" / "released"
HAS_CUDA = torch.cuda.is_available()
if HAS_CUDA:
    torch.cuda.init()  # before any test hides the device
TINY = {
    "stride": 4,
    "codebook_size": 32,
    "latent_dim": 4,
    "encoder_widths": (16,),
    "encoder_blocks": (1,),
    "decoder_widths": (16,),
    "decoder_blocks": (1,),
    "crop_size": 16,
    "batch_size": 16,
    "validation_images": 1,
}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@cache
def _whole_photo():
    return np.asarray(Image.open(PHOTO))


def photo(width=64, height=48, seed=0):
    """A crop of the example photo."""
    pixels = _whole_photo()
    rng = np.random.default_rng(seed)
    top, left = rng.integers(400 - height + 1), rng.integers(600 - width + 1)
    return pixels[top : top + height, left : left + width].copy()


def save_photo(path, width=64, height=48, seed=0):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo(width, height, seed)).save(path)
    return path


def picture_bytes(seed=0, kind="PNG", width=16, height=16, **options):
    file = io.BytesIO()
    Image.fromarray(photo(width, height, seed)).save(file, kind, **options)
    return file.getvalue()


def tar_bytes(members, mode="w"):
    """`members` is a dict, or (name, bytes) pairs where names repeat."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def zip_bytes(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def pictures_at(*names):
    """A different picture under each name."""
    return {name: picture_bytes(zlib.crc32(name.encode())) for name in names}


def numbered(count, first=0, folder=""):
    return pictures_at(*(f"{folder}{n:03}.png" for n in range(first, first + count)))


def meanings(pack):
    """The split, class and caption of each sample, by name. A label without a name is a number."""
    dataset, found = vqtok.TokenDataset(pack), {}
    for index, sample in enumerate(dataset):
        label = None if sample["label"] < 0 else sample["label"]
        label = dataset.classes[label] if dataset.classes and label is not None else label
        found[sample["name"]] = (dataset.read(index).info.split, label, sample["caption"])
    return found


def write_files(folder, files):
    for name, data in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in files_in(folder)}


def captions(pack):
    return {sample["name"]: sample["caption"] for sample in vqtok.TokenDataset(pack)}


def tiny_recipe(**changes):
    return vqtok.Recipe(**{**TINY, "steps": 10, **changes})


def small_lpips(*_, widths=(4, 8, 8, 8, 8)):
    """LPIPS on a narrow backbone with random weights. It stands in for `load_lpips`."""
    generator, weights, inputs = torch.Generator().manual_seed(0), {}, 3
    for number, (stage, width) in enumerate(zip(STAGES, widths, strict=True)):
        for layer in stage:
            kernel = torch.randn(width, inputs, 3, 3, generator=generator) * (2 / 9 / inputs) ** 0.5
            weights[f"features.{layer}.weight"], inputs = kernel, width
            weights[f"features.{layer}.bias"] = torch.full((width,), 0.1)
        weights[f"channels.{number}"] = torch.rand(width, generator=generator)
    return Lpips(weights)


def write_tiny_recipe(path, **changes):
    values = tiny_recipe(**changes).given()
    Path(path).write_text("".join(f"{key} = {json.dumps(v)}\n" for key, v in values.items()))
    return path


def shards_of(pack):
    index = json.loads(Path(pack, "vqtok-pack.json").read_text())
    return [Path(pack, shard["file"]) for shard in index["shards"]]


def samples_of(pack):
    """All that a reader can see of a pack."""
    dataset, splits = vqtok.TokenDataset(pack, fields=True), {}
    for split in vqtok.info(pack)["splits"]:
        splits |= {sample["name"]: split for sample in vqtok.TokenDataset(pack, split=split)}
    found = {
        s["name"]: (s["tokens"].tolist(), s["fields"], s["label"], splits[s["name"]])
        for s in dataset
    }
    assert len(found) == len(dataset)
    return found


def zero_first_tokens(pack, byte_count):
    shard = shards_of(pack)[0]
    with shard.open("r+b") as file:
        file.seek(locate_tensors(shard)["tokens"].offset)
        file.write(bytes(byte_count))


def files_in(folder):
    return sorted(p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file())


def assert_one_line(error):
    text = str(error)
    assert len(text.splitlines()) == 1 and len(text) < 2000 and text.endswith("."), text


def command(*arguments):
    return [sys.executable, "-m", "vqtok", *map(str, arguments)]


def torchrun(*arguments, status=0):
    """Two ranks on gloo, over loopback."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    line = [*launcher, *rendezvous, "--local-addr", "127.0.0.1", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=180)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Cli:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Outcome(stop.value.code or 0, *self.capsys.readouterr())

    def ok(self, *arguments):
        outcome = self(*arguments)
        assert outcome.status == 0, outcome.err
        return outcome.out

    def json(self, *arguments):
        return json.loads(self.ok(*arguments, "--json"), parse_constant=pytest.fail)

    def refuses(self, *arguments, status=1):
        """One line on stderr, nothing on stdout, and no file made or changed."""

        def snapshot():
            return {name: Path(name).read_bytes() for name in files_in(".")}

        before = snapshot()
        outcome = self(*arguments)
        assert (outcome.status, outcome.out) == (status, ""), outcome
        assert outcome.err.count("\n") == 1, outcome.err
        assert snapshot() == before
        return outcome.err


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VQTOK_MODEL", raising=False)
    monkeypatch.setenv("VQTOK_CACHE", str(tmp_path / "cache"))
    if not request.node.get_closest_marker("cuda"):
        # `auto` is the CPU, here and in child processes, also where there is a GPU.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not HAS_CUDA:
        pytest.skip("needs a CUDA device")
    # Inputs here are too small to gain from threads, and child processes must round alike.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture(scope="session")
def f8():
    return vqtok.load("f8", "cpu")


@pytest.fixture(scope="session")
def f8_v1():
    return vqtok.load("f8-v1", "cpu")


@pytest.fixture(scope="session")
def crops(tmp_path_factory):
    """A .npy array of 40 small images."""
    path = tmp_path_factory.mktemp("data") / "crops.npy"
    np.save(path, np.stack([photo(32, 32, seed) for seed in range(40)]))
    return path


@pytest.fixture(scope="session")
def tiny_run(crops, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "tiny"
    vqtok.train(crops, run, tiny_recipe(steps=30), device="cpu")
    return run


@pytest.fixture(scope="session")
def tiny(tiny_run):
    return vqtok.load(tiny_run, "cpu")


@pytest.fixture
def pack(tiny):
    """Packs `d`, or other inputs, into `k` or another output."""

    def run(inputs="d", output="k", **options):
        return vqtok.encode_files(inputs, output, model=tiny, pack=True, metrics=False, **options)

    return run


@pytest.fixture
def small_backbone(monkeypatch):
    for user in ("vqtok.jobs.scoring", "vqtok.training.job"):
        monkeypatch.setattr(f"{user}.load_lpips", small_lpips)


@pytest.fixture
def reads(monkeypatch):
    """The names of the samples whose bytes were read."""
    found, read = [], read_ahead._read
    monkeypatch.setattr(
        read_ahead,
        "_read",
        lambda request, *rest: found.append(request.sample.name) or read(request, *rest),
    )
    return found
