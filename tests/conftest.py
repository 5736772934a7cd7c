import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

import vqtok
from vqtok.cli import main

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
PHOTO = ROOT / "examples" / "coffee.jpg"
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


def photo(width=64, height=48, seed=0):
    """A crop of the example photo."""
    pixels = np.asarray(Image.open(PHOTO))
    rng = np.random.default_rng(seed)
    top, left = rng.integers(400 - height + 1), rng.integers(600 - width + 1)
    return pixels[top : top + height, left : left + width].copy()


def save_photo(path, width=64, height=48, seed=0):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo(width, height, seed)).save(path)
    return path


def tiny_recipe(**changes):
    return vqtok.Recipe(**{**TINY, "steps": 10, **changes})


def write_tiny_recipe(path, **changes):
    values = tiny_recipe(**changes).given()
    Path(path).write_text("".join(f"{key} = {json.dumps(v)}\n" for key, v in values.items()))
    return path


def files_in(folder):
    return sorted(p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file())


def command(*arguments):
    return [sys.executable, "-m", "vqtok", *map(str, arguments)]


def torchrun(*arguments):
    """Two ranks on gloo, over loopback."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    line = [*launcher, *rendezvous, "--local-addr", "127.0.0.1", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VQTOK_MODEL", raising=False)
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
