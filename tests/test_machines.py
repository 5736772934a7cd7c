"""Machines that are not at hand, simulated."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conftest import photo, pictures_at, save_photo, write_files
from torch.nn import functional

import vqtok
from vqtok.devices import resolve_device
from vqtok.images.write import read_stamp
from vqtok.models import native, probe, tiled
from vqtok.nn.lookup import plain_lookup
from vqtok.training.acceleration import compiled


def python(program, *arguments, **environment):
    line = [sys.executable, "-c", program, *map(str, arguments)]
    variables = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | environment
    done = subprocess.run(line, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def bf16_units(monkeypatch):
    monkeypatch.setattr(native, "has_fast_bf16", lambda device: True)


def test_auto_decodes_in_bf16_and_says_so(cli, bf16_units):
    save_photo("photos/a.png")
    cli.ok("encode", "photos", "-o", "tokens")
    line, pictures = ("decode", "tokens", "-o", "out"), {}
    for asked, used in (("auto", "bf16"), ("fp32", "fp32")):
        result = cli.json(*line, "--precision", asked)
        assert (result["precisions"], result["decoded"]) == ({"f8-v2": used}, 1)
        assert read_stamp("out/a.png").precision == used
        assert cli.json("stats", "photos", "--precision", asked)["decoded_in"] == used
        pictures[used] = np.array(vqtok.read_image("out/a.png"), int)
    assert 0 < abs(pictures["bf16"] - pictures["fp32"]).max() <= 4
    assert cli.json(*line)["unchanged"] == 1


def test_another_decoder_must_earn_bf16(bf16_units):
    tokenizer, grids = vqtok.load("f8-v1"), torch.arange(16).view(1, 4, 4)
    before, layers = tokenizer.decode_batch(grids), tokenizer.network.decoder.layers
    layers[-2].bias.data += 0.1
    assert tokenizer.decoding_precision() == "bf16"
    assert not tokenizer.decode_batch(grids).equal(before)
    # A large offset that the last layer takes off again is harmless in fp32 alone.
    layers[-3].mix.bias.data += 100
    layers[-2].bias.data -= 100 * layers[-2].weight.sum((1, 2, 3))
    assert tokenizer.decoding_precision() == "fp32"


def test_bf16_encoding_changes_few_tokens_and_is_recorded(f8):
    exact, fast = (t.encode(photo(256, 192)) for t in (f8, vqtok.load(f8, precision="bf16")))
    assert (exact.info.preprocessing.precision, fast.info.preprocessing.precision) == (
        "fp32",
        "bf16",
    )
    assert 0.85 < (exact.grid == fast.grid).mean() < 1


def test_without_onednn(f8, monkeypatch):
    pixels = np.stack([photo(40, 24, seed) for seed in range(2)])
    grids, decoded = vqtok.load(f8, precision="fp32").round_trip(pixels)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(functional, "conv2d", pytest.fail)  # which is slow there
    assert f8.decoding_precision() == "fp32"
    assert np.array_equal(f8.encode_pixels(pixels), grids)
    assert abs(f8.decode_grids(grids, 40, 24).astype(int) - decoded).max() <= 1


@pytest.mark.parametrize("fault", ["no kernel image", "other tokens"])
def test_auto_leaves_a_gpu_that_fails(cli, monkeypatch, fault):
    calls = []

    def encode(*arguments, real=tiled.encode):
        calls.append(None)
        if len(calls) == 2 and fault == "no kernel image":
            raise RuntimeError("CUDA error: no kernel image is available")
        return real(*arguments) + (len(calls) == 2)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(probe, "resolve_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(probe, "_is_cuda_sound", probe._is_cuda_sound.__wrapped__)
    monkeypatch.setattr(tiled, "encode", encode)
    status, _, err = cli("encode", save_photo("a.png"))
    assert (status, "Using the CPU" in err, fault in err) == (0, True, True)


@pytest.mark.parametrize(("gpus", "rank", "index"), [(4, None, 2), (4, 1, 1), (1, 1, 0)])
def test_which_gpu_cuda_means(monkeypatch, gpus, rank, index):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    monkeypatch.setattr("vqtok.devices.is_launched", lambda: rank is not None)
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    assert resolve_device("cuda") == torch.device("cuda", index)


def test_no_convolution_gets_a_sliced_view(monkeypatch):
    """MPS misreads those."""
    tokenizer, dense = vqtok.load("f8-v2"), []

    def conv2d(features, *rest, real=functional.conv2d):
        dense.append(features.is_contiguous(memory_format=torch.channels_last))
        return real(features, *rest)

    monkeypatch.setattr(functional, "conv2d", conv2d)
    monkeypatch.setattr("vqtok.nn.blocks._is_onednn_passed_over", lambda features: False)
    tokenizer.tile_size = 64
    tokenizer.round_trip(photo(136, 72)[None])
    assert dense and all(dense)


def test_the_plain_lookup_far_from_the_origin():
    codebook, latents = (100 + 0.05 * torch.randn(count, 8) for count in (2000, 1000))
    nearest = torch.cdist(latents.double(), codebook.double()).argmin(1)
    assert plain_lookup(latents, codebook).equal(nearest)


def test_a_cpu_quota_limits_torchs_threads():
    program = """
import atexit, os, sys
os.sched_getaffinity = lambda pid: range(64)
atexit.register(lambda: print(sys.modules["torch"].get_num_threads()))
from vqtok.cli import main
main()
"""
    assert python(program, "encode", save_photo("a.png"), "-q", LOKY_MAX_CPU_COUNT="1") == "1\n"


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_without_shared_memory(code):
    """Semaphores live in /dev/shm."""
    program = f"""
import _multiprocessing, vqtok

class Refused(_multiprocessing.SemLock):
    def __new__(cls, *arguments, **options):
        raise OSError({code}, "/dev/shm")

_multiprocessing.SemLock = Refused
print(vqtok.encode_files("photos", "tokens", workers=2).encoded)
print(vqtok.decode_files("tokens", "out", workers=2).decoded)
"""
    write_files("photos", pictures_at("0.png", "1.png"))
    assert python(program).split() == ["2", "2"]


def test_workers_end_with_a_job_whose_death_getppid_does_not_show():
    Path("windows.py").write_text("import os\nos.getppid = lambda parent=os.getppid(): parent\n")
    program = """
import os
from vqtok.runtime.workers import Workers
pool = Workers(1, "windows")
print(pool.result(pool.submit(os.getpid), ""), flush=True)
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as job:
        worker = int(job.stdout.readline())

    def is_running():
        try:
            return psutil.Process(worker).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while is_running():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_rename_over_an_open_file_is_tried_again(f8, monkeypatch):
    refusals = [PermissionError(errno.EACCES, "in use")] * 2

    def replace(source, target, real=os.replace):
        if refusals:
            raise refusals.pop()
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    f8.encode(photo()).save("a.npy")
    assert Path("a.npy").exists() and not refusals


def test_a_time_zone_without_tzdata():
    import pyarrow as pa
    import pyarrow.parquet

    taken = pa.array([0], pa.timestamp("s", "Europe/Paris"))
    table = pa.table({"image": list(pictures_at("0.png").values()), "taken": taken})
    pyarrow.parquet.write_table(table, "a.parquet")
    program = """
import sys
sys.modules.update(tzdata=None, pytz=None, pandas=None)
import vqtok
vqtok.encode_files("a.parquet", "pack", pack=True, fields="taken")
print(vqtok.TokenDataset("pack").read(0).info.texts["taken"])
"""
    assert python(program, PYTHONTZPATH="").startswith("1970-01-01")


def test_a_failed_compile_of_the_backward_graph_falls_back(monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    def fail(graph, inputs):
        raise RuntimeError("no compiler")

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph.forward, bw_compiler=fail)
    monkeypatch.setattr(
        torch, "compile", lambda function, real=torch.compile, **_: real(function, backend=backend)
    )
    values, warnings = torch.zeros(3, requires_grad=True), []
    compiled(lambda x: x.sin().sum(), True, warnings.append)(values).backward()
    assert values.grad.tolist() == [1, 1, 1]
    assert "no compiler" in warnings[0]


@pytest.mark.skipif(sys.platform != "linux", reason="about glibc")
def test_only_the_command_line_retunes_the_allocator():
    """A block that glibc has mapped by itself goes back to the system when it is freed."""
    program = """
import psutil, vqtok
from vqtok.cli.process import tune_process

def is_given_back():
    block = b"x" * (28 << 20)
    before = psutil.Process().memory_info().rss
    del block
    return before - psutil.Process().memory_info().rss > 20 << 20

vqtok.load("f8-v1")
print(is_given_back())
"""
    assert python(program) == "True\n"
    assert python(program.replace('vqtok.load("f8-v1")', "tune_process()")) == "False\n"
