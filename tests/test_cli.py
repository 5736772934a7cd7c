import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from conftest import PHOTO, files_in, photo, save_photo
from PIL import Image

import vqtok


def test_encode_and_decode_with_defaults(cli):
    save_photo("img.png", 50, 35)
    report = cli.ok("encode", "img.png")
    assert all(text in report for text in ("5 rows x 7 columns", "bits/pixel", "used", "PSNR"))
    cli.ok("decode", "img.npy")
    assert files_in(".") == ["img.decoded.png", "img.npy", "img.png"]
    assert np.abs(np.array(Image.open("img.decoded.png"), int) - photo(50, 35)).mean() < 12


def test_the_same_command_writes_the_same_bytes(cli):
    for name in ("a.npy", "b.npy", "a.safetensors", "b.safetensors"):
        assert cli.json("encode", PHOTO, "-o", name, "--no-metrics")["psnr"] is None
    for suffix in (".npy", ".safetensors"):
        assert Path(f"a{suffix}").read_bytes() == Path(f"b{suffix}").read_bytes()
    assert np.array_equal(np.load("a.npy"), safetensors.numpy.load_file("a.safetensors")["tokens"])


@pytest.mark.parametrize("extension", ["png", "JPG", "webp", "avif", "tif", "bmp", "ppm"])
def test_the_extension_picks_the_picture_format(cli, extension):
    cli.ok("encode", save_photo("a.png"))
    cli.ok("decode", "a.npy", "-o", f"out.{extension}")
    expected = Image.registered_extensions()[f".{extension.lower()}"]
    assert Image.open(f"out.{extension}").format == expected


def test_the_model_is_found_by_fingerprint_and_never_swapped(cli, tiny_run, monkeypatch):
    cli.ok("encode", save_photo("a.png"), "-m", "f16")
    assert cli.json("decode", "a.npy")["models"] == ["f16-v2"]
    message = cli.refuses("decode", "a.npy", "-m", "f4", "--force")
    assert "f16-v2" in message and "f4-v2" in message
    cli.ok("encode", "a.png", "-m", tiny_run, "-o", "own.npy")
    assert "not bundled" in cli.refuses("decode", "own.npy")
    monkeypatch.setenv("VQTOK_MODEL", str(tiny_run))
    assert cli.json("decode", "own.npy")["models"] == ["tiny"]


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", ">u2", "u4", "i8", "u8"])
def test_bare_grids_need_a_model(cli, f8, dtype):
    grid = np.arange(6).reshape(2, 3)
    np.save("g.npy", np.asfortranarray(grid.astype(dtype)))
    assert "f8-v2" in cli.refuses("decode", "g.npy", status=2)
    assert "-m f8-v1 or -m f8-v2" in cli.refuses("decode", "g.npy", "-m", "f8", status=2)
    cli.ok("decode", "g.npy", "-m", "f8-v2")
    assert np.array_equal(Image.open("g.decoded.png"), f8.decode(grid))


def test_bare_writes_the_grid_alone(cli):
    cli.ok("encode", save_photo("a.png"), "--bare")
    np.save("plain.npy", np.load("a.npy"))
    assert Path("a.npy").read_bytes() == Path("plain.npy").read_bytes()


def test_what_generators_write(cli, f8):
    grids = np.arange(18).reshape(3, 2, 3)
    np.save("batch.npy", grids)
    np.save("rows.npy", grids.reshape(3, 6))
    np.save("one.npy", grids[2].ravel())
    safetensors.numpy.save_file({"ids": grids[2], "logits": np.zeros(3)}, "any.safetensors")
    cli.ok("decode", "batch.npy", "-m", "f8-v2")
    cli.ok("decode", "rows.npy", "-m", "f8-v2", "--shape", "2x3", "-o", "rows")
    assert "--shape" in cli.refuses("decode", "one.npy", "-m", "f8-v2")
    cli.ok("decode", "one.npy", "-m", "f8-v2", "--shape", "2X3")
    cli.ok("decode", "any.safetensors", "-m", "f8-v2")
    assert files_in("rows") == ["000000.png", "000001.png", "000002.png"]
    for path in (
        "batch.decoded/000002.png",
        "rows/000002.png",
        "one.decoded.png",
        "any.decoded.png",
    ):
        assert np.abs(np.array(Image.open(path), int) - f8.decode(grids[2])).max() <= 1


def test_nothing_is_overwritten_without_force_and_inputs_never(cli):
    cli.ok("encode", save_photo("a.png"))
    assert "--force" in cli.refuses("encode", "a.png")
    assert "--force" in cli.refuses("decode", "a.npy", "-o", save_photo("b.png", seed=1))
    cli.ok("encode", "a.png", "--force")
    np.save("pixels.npy", photo())
    os.link("pixels.npy", "alias.npy")
    assert "input" in cli.refuses("encode", "pixels.npy", "--force")
    assert "input" in cli.refuses("encode", "pixels.npy", "-o", "alias.npy", "--force")


@pytest.mark.parametrize("name", ["my [bold]café :smile: [1].png", "-dash.png"])
def test_names_print_as_they_are(cli, name):
    save_photo(name)
    assert name.replace(".png", ".npy") in cli.ok("encode", "--", name)
    assert f"x{name}" in cli.refuses("encode", f"x{name}")


def test_control_characters_in_names_are_escaped(cli):
    assert r"a\n\x1b[2J.png" in cli.refuses("encode", "a\n\x1b[2J.png")


def test_quiet_prints_nothing(cli):
    assert cli("encode", save_photo("a.png"), "--quiet") == (0, "", "")


def test_models_lists_the_bundled_ones(cli):
    rows = cli.json("models")["models"]
    assert [(row["name"], row["default"]) for row in rows] == [
        ("f4-v1", False),
        ("f4-v2", False),
        ("f8-v1", False),
        ("f8-v2", True),
        ("f16-v1", False),
        ("f16-v2", False),
    ]
    assert "f8-v2 (default)" in cli.ok("models")


def test_help_usage_errors_and_stats_of_a_pack_do_not_import_torch():
    vqtok.encode_files(save_photo("a.png"), "k", pack=True)
    script = """
import sys
from vqtok.cli import main
cases = {"--help": 0, "train --help": 0, "encode": 2, "encode a.png -o t.txt": 2, "bogus": 2,
         "decode a.png --shape 3": 2, "train a.png --stride 5": 2, "encode a.png --device tpu": 2,
         "encode a.png --background nope": 2, "stats --frame 0": 2, "export --help": 0,
         "encode a.png --flip": 2, "encode a.png --size 3x": 2, "decode a.png --realism 2": 2,
         "stats k": 0, "info k": 0}
for line, status in cases.items():
    try:
        main(line.split())
    except SystemExit as stop:
        assert stop.code == status, line
    heavy = {"torch", "matplotlib", "jinja2", "pyarrow", "onnx", "huggingface_hub"}
    assert not heavy & set(sys.modules), line
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_public_name_resolves():
    assert all(callable(getattr(vqtok, name)) for name in vqtok.__all__)
