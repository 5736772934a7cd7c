import errno
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from conftest import photo, save_photo
from PIL import Image

from vqtok.models.file import read_model


def save_with_metadata(path, tensors, fields):
    safetensors.numpy.save_file(tensors, path, {"vqtok": json.dumps(fields)})


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no such file"), (b"", "empty"), (b"<html>", "not an image")]
)
@pytest.mark.parametrize("verb", ["encode", "stats"])
def test_bad_images(cli, verb, content, cause):
    if content is not None:
        Path("a.png").write_bytes(content)
    message = cli.refuses(verb, "a.png")
    assert "a.png" in message and cause in message


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([[0, -1]]), "sample 0, row 0, column 1 holds -1"),
        (np.array([[[0], [1]], [[2], [16384]]]), "sample 1, row 1, column 0 holds 16384"),
        (np.array([[2**63]], np.uint64), "holds 9223372036854775808"),
        (np.array([[0.5]]), "whole numbers"),
        (np.array([[True]]), "whole numbers"),
        (np.zeros((0, 4), int), "no tokens"),
        (np.array([{"a": 1}]), "pickled"),
        (np.zeros(4, int), "--shape"),
        (np.zeros((9, 9, 3), np.uint8), "looks like an image"),
    ],
)
def test_bad_tokens(cli, array, cause):
    np.save("t.npy", array)
    message = cli.refuses("decode", "t.npy", "-m", "f8-v2")
    assert "t.npy" in message and cause in message


def test_a_raw_pickle_is_never_loaded(cli):
    Path("t.npy").write_bytes(pickle.dumps([[1]]))
    assert "pickled" in cli.refuses("decode", "t.npy", "-m", "f8-v2")


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
@pytest.mark.parametrize("kept", [0, 20, 150, -10])
def test_truncated_token_files(cli, f8, suffix, kept):
    path = Path(f"t{suffix}")
    f8.encode(photo()).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    assert ("damaged" if kept else "empty") in cli.refuses("decode", path, "-m", "f8-v2")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"width": 500}, "metadata describes"),
        ({"width": -1}, "width"),
        ({"codebook_size": 60000}, "not its model's"),
    ],
)
def test_bad_metadata(cli, f8, change, cause):
    tokens = f8.encode(photo())
    fields = json.loads(tokens.info.to_json())
    save_with_metadata("t.safetensors", {"tokens": tokens.grid}, fields | change)
    assert cause in cli.refuses("decode", "t.safetensors")
    save_with_metadata("t.safetensors", {"tokens": tokens.grid}, fields | {"a_later_key": 1})
    cli.ok("decode", "t.safetensors")


def test_models_and_tokens_mixed_up(cli, f8):
    f8.encode(photo()).save("t.safetensors")
    assert "is a model" in cli.refuses("decode", f8.path, "-o", "a.png")
    safetensors.numpy.save_file({"tokens": np.zeros((2, 2), int)}, "bare.safetensors")
    assert "not a vqtok model" in cli.refuses(
        "encode", save_photo("a.png"), "-m", "bare.safetensors"
    )
    assert "f4, f8, f16" in cli.refuses("encode", "a.png", "-m", "f9")


def test_a_flipped_bit_in_a_model(cli, tiny_run):
    data = bytearray((tiny_run / "model.safetensors").read_bytes())
    data[-100] ^= 1
    Path("m.safetensors").write_bytes(data)
    assert "checksum" in cli.refuses("encode", save_photo("a.png"), "-m", "m.safetensors")


def test_unwritable_places(cli, monkeypatch):
    save_photo("a.png")
    assert "cannot be written" in cli.refuses("encode", "a.png", "-o", "a.png/t.npy")

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(
        Path,
        "open",
        lambda path, mode="r", real=Path.open: full() if "x" in mode else real(path, mode),
    )
    assert "No space left" in cli.refuses("encode", "a.png")


def test_unavailable_device(cli):
    assert "not available" in cli.refuses("encode", save_photo("a.png"), "--device", "cuda:99")


def test_max_pixels(cli):
    cli.ok("encode", save_photo("a.png"), "--max-pixels", 64 * 48)
    assert "--max-pixels" in cli.refuses("encode", "a.png", "--force", "--max-pixels", 3071)
    assert "--max-pixels" in cli.refuses("decode", "a.npy", "--max-pixels", 3071)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_limits_are_checked_from_headers_under_a_memory_cap(tiny_run):
    Image.new("1", (17_000, 17_000)).save("big.png")
    Image.new("1", (8, 8)).save("huge.bmp")
    with open("huge.bmp", "r+b") as file:
        file.seek(18)
        file.write((60_000).to_bytes(4, "little") * 2)
    np.lib.format.open_memmap("grid.npy", "w+", np.uint8, (3000, 3000))
    model = read_model(tiny_run / "model.safetensors")
    fields = json.loads(model.info.to_json())
    fields["config"] |= {"decoder_widths": [2048], "decoder_blocks": [32]}
    save_with_metadata("wide.safetensors", model.weights, fields)
    fields["config"] |= {"decoder_blocks": [5]}
    save_with_metadata("lying.safetensors", model.weights, fields)
    save_photo("a.png")
    script = """
import resource, vqtok.jobs.encode, vqtok.jobs.decode
from vqtok.cli import main
vqtok.load("f8").encode("a.png")
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (250 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for line in ("encode big.png", "encode huge.bmp", "decode grid.npy -m f8-v2",
             "encode a.png -m wide.safetensors", "encode a.png -m lying.safetensors"):
    try:
        main(line.split())
    except SystemExit as stop:
        assert stop.code == 1
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    *over, lying = done.stderr.splitlines()
    assert len(over) == 4 and all("over the limit" in line for line in over), done.stderr
    assert "do not fit its config" in lying


def test_a_mix_up_points_to_the_right_command_or_option(cli):
    save_photo("a.png")
    cli.ok("encode", "a.png")
    np.save("images.npy", np.zeros((2, 8, 8, 3), np.uint8))
    assert "decode" in cli.refuses("encode", "a.npy")
    assert "encode" in cli.refuses("decode", "images.npy", "-m", "f8-v2")
    assert "--report" in cli.refuses("stats", "a.png", "-o", "r.html", status=2)
    assert "needs a folder" in cli.refuses("train", "images.npy", "-o", "a.png")
