"""No answer is silently wrong, and no input is passed over in silence."""

import json
import ntpath
import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import (
    captions,
    files_in,
    photo,
    picture_bytes,
    save_photo,
    tiny_recipe,
    write_files,
    zero_first_tokens,
)
from PIL import Image

import vqtok
from vqtok.storage.inputs import input_names


@pytest.fixture(scope="module")
def dec(crops, tmp_path_factory):
    """f8-v1's tokens, with another decoder."""
    run = tmp_path_factory.mktemp("runs") / "dec"
    recipe = vqtok.Recipe(steps=2, batch_size=2, decoder_only=True, validation_images=1)
    vqtok.train(crops, run, recipe, start_from="f8-v1", device="cpu")
    return run


@pytest.mark.parametrize("format", ["png", "jpg", "webp", "avif", "tiff", "bmp", "ppm"])
def test_our_own_pictures_are_passed_over_among_the_users(cli, format):
    cli.ok("encode", save_photo("img.png", 200, 150))
    truth = cli.json("stats", "img.png")["psnr"]
    cli.ok("decode", "img.npy")
    cli.ok("decode", "img.npy", "-o", "out/", "--format", format)
    figures = cli.json("stats", ".")
    assert (figures["psnr"], figures["passed_over"]["picture made by vqtok"]) == (truth, 2)
    assert cli.json("stats", "out")["images"] == cli.json("stats", "img.decoded.png")["images"] == 1


def test_encode_and_train_pass_over_a_runs_samples(cli):
    for seed in range(3):
        save_photo(f"p/{seed}.png", seed=seed)
    vqtok.train("p", "p/run", tiny_recipe(steps=1))
    again = vqtok.train("p", "other", tiny_recipe(steps=1))
    assert (again.images, again.passed_over["picture made by vqtok"]) == (2, 1)
    assert "picture made by vqtok (1)" in cli.ok("encode", "p", "-o", "k", "--pack")
    assert len(captions("k")) == 3


def test_damaged_tokens_in_a_shard_are_refused_and_the_rest_is_not_hashed(cli, crops):
    cli.ok("encode", crops, "-o", "k", "--pack", "--shard-size", 20)
    zero_first_tokens("k", byte_count=32)
    dataset = vqtok.TokenDataset("k")
    assert dataset[1]["name"] == "000001"
    with pytest.raises(vqtok.VqtokError, match="damaged"):
        dataset[0]
    status, _, err = cli("decode", "k", "-o", "out")
    assert (status, len(files_in("out"))) == (1, 39) and "damaged" in err


def test_tokens_of_a_retrained_decoder_ask_which_decoder(cli, dec):
    cli.ok("encode", save_photo("x.png"), "-m", dec, "-o", "d.npy")
    message = cli.refuses("decode", "d.npy")
    assert "-m dec" in message and "-m f8-v1" in message
    assert cli.json("decode", "d.npy", "-m", "f8-v1")["models"] == ["f8-v1"]


def test_a_packs_decoder_changes_only_with_force(cli, crops, dec):
    shutil.copytree(dec, "dec")
    line = ("encode", save_photo("p/a.png").parent, "-o", "dp", "--pack")
    cli.ok(*line, "-m", "dec")
    old = vqtok.load("dp").info
    vqtok.train(crops, "dec", vqtok.Recipe(steps=4), resume=True)
    assert cli.json(*line, "-m", "dec")["unchanged"] == 1 and vqtok.load("dp").info == old
    assert "--force" in cli.refuses(*line, "-m", "dec/model.safetensors")
    cli.ok(*line, "-m", "dec", "--force")
    assert vqtok.load("dp").info == vqtok.load("dec").info != old
    cli.ok(*line, "-m", "f8-v1", "--force")
    assert vqtok.load("dp").name == "f8-v1"


@pytest.mark.parametrize("through_data", [False, True])
def test_the_fingerprint_follows_the_weights_and_the_changed_model_can_be_saved(through_data):
    tokenizer = vqtok.load("f8-v1")
    before, bias = tokenizer.encode(photo()), tokenizer.network.encoder.project.bias
    if through_data:
        bias.data += 0.1
    else:
        tokenizer.network.requires_grad_(True)(torch.zeros(1, 3, 8, 8))[0].sum().backward()
        torch.optim.SGD([bias], 0.01).step()
    after = tokenizer.encode(photo())
    assert after.info.model.fingerprint == tokenizer.fingerprint != before.info.model.fingerprint
    with pytest.raises(vqtok.VqtokError, match="was made with"):
        tokenizer.decode(before)
    tokenizer.save("mine.safetensors")
    assert np.array_equal(vqtok.load("mine.safetensors").decode(after), tokenizer.decode(after))


def test_a_grid_is_int64_in_memory_and_small_on_disk(f8):
    tokens = f8.encode(photo())
    tokens.save("t.npy")
    vqtok.Tokens(tokens.grid).save("bare.npy")
    assert np.load("t.npy").dtype == np.load("bare.npy").dtype == np.uint16
    for grid in (tokens.grid, vqtok.load_tokens("t.npy").grid):
        assert (grid + 60_000).min() >= 60_000


def test_rows_as_long_as_a_picture_need_a_shape(cli):
    np.save("samples.npy", np.zeros((3, 256), int))
    line = ("decode", "samples.npy", "-m", "f16-v1")
    assert "--shape 16x16" in cli.refuses(*line, status=2)
    assert cli.json(*line, "--shape", "16x16", "-o", "out")["images"] == 3
    assert cli.json(*line, "--shape", "3x256")["size"] == [4096, 48]


@pytest.mark.parametrize("variables", [{"RANK": "1"}, {"WORLD_SIZE": "2"}, {"LOCAL_RANK": "x"}])
def test_a_stray_rank_variable_changes_nothing(cli, monkeypatch, variables):
    write_files("mix", {"a.png": picture_bytes(), "b.png": "junk"})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    status, out, err = cli("encode", "mix", "-o", "t")
    assert status == 1 and "1 image encoded" in out and "b.png" in err


def test_a_loose_json_is_stored_only_on_request(cli):
    write_files("p", {"0.png": picture_bytes(), "0.json": '{"gps": [1, 2]}', "0.txt": "a cup"})
    summary = cli.ok("encode", "p", "-o", "t")
    assert b"gps" not in Path("t/0.npy").read_bytes()
    assert "1 with a caption; stored with them: txt (1)" in summary and ".json (1)" in summary
    assert cli.json("encode", "p", "-o", "t", "--store-json")["stored"] == {"json": 1, "txt": 1}


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["/home/alice/pics", "/mnt/disk/scans"], ["pics", "scans"]),
        (["/home/alice/pics", "/home/bob/pics", "/a/b/c.png"], ["alice/pics", "bob/pics", "c.png"]),
        (["/p/cat/1.png", "/p/cat/2.png", "/p/dog/1.png"], ["cat/1.png", "cat/2.png", "dog/1.png"]),
        (["/x/cats", "/y/cats/a", "/y/dogs/a"], ["x/cats", "cats/a", "dogs/a"]),
        (["/a", "/b/a"], ["root/a", "b/a"]),
    ],
)
def test_names_are_the_shortest_that_tell_inputs_apart(paths, names):
    assert input_names([Path(path) for path in paths]) == names


def test_inputs_on_two_windows_drives(monkeypatch):
    monkeypatch.setattr("vqtok.storage.inputs.Path", PureWindowsPath)
    monkeypatch.setattr("vqtok.storage.inputs.os", SimpleNamespace(path=ntpath))
    assert input_names(["C:\\pics", "D:\\pics"]) == ["C/pics", "D/pics"]


def test_pixels_that_spell_a_pickles_dtype_are_read(cli):
    np.save("a.npy", np.full((8, 8, 3), (39, 124, 79), np.uint8))
    assert cli.json("encode", "a.npy", "-o", "t.npy")["images"] == 1


@pytest.mark.parametrize("layout", [(), ("--bare",), ("--pack",), ("--format", "safetensors")])
def test_odd_and_long_names_go_all_the_way(cli, layout):
    names = ["a:b.png", "c\\d.png", "x" * 247 + ".png", "é" * 125 + ".png", "é" * 124 + "e.png"]
    write_files("p", {name: picture_bytes(seed) for seed, name in enumerate(names)})
    cli.ok("encode", "p", "-o", "t", *layout)
    assert cli.json("encode", "p", "-o", "t", *layout)["unchanged"] == 5
    assert cli.json("decode", "t", "-o", "out", "--format", "tiff")["decoded"] == 5
    assert len(files_in("out")) == 5


def test_links_that_loop_cost_nothing_else(cli):
    save_photo("p/a.png")
    save_photo("elsewhere.png")
    os.symlink("latest", "p/latest")
    os.symlink("..", "p/up")
    result = cli.json("encode", "p", "-o", "t")
    assert (result["images"], sum(result["passed_over"].values())) == (1, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_a_huge_array_is_read_by_rows_under_a_memory_cap(tiny_run):
    np.lib.format.open_memmap("big.npy", "w+", np.uint8, (500, 1024, 1024, 3))  # sparse on disk
    script = f"""
import resource, vqtok
tokenizer = vqtok.load({str(tiny_run)!r})
tokenizer.batch_pixels = 1
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (700 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
def stop(done, total):
    if done == 20:
        raise SystemExit(total != 500)
vqtok.encode_files("big.npy", "t", model=tokenizer, size=8, workers=0, on_progress=stop)
raise SystemExit("it never got there")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_what_could_hold_pictures_is_named_and_metadata_is_only_counted(cli):
    unread = ["a.7z", "b.tar.zst", "c.jxl", "d.nef", "f.tar.xz", "g.zip"]
    write_files("p", dict.fromkeys(unread, picture_bytes()))
    write_files(
        "p",
        dict.fromkeys(["ok.png", "plain", "e.jpg_large"], picture_bytes())
        | {"ok.npz": "", "ok.xml": ""},
    )
    np.save("p/embeddings.npy", np.zeros((2, 8), np.float32))
    status, out, err = cli("encode", "p", "-o", "t", "--json")
    assert status == 1 and all(f"p/{name}" in err for name in unread)
    result = json.loads(out)
    assert (result["images"], result["passed_over"]) == (3, {".npz": 1, ".xml": 1, ".npy": 1})


def test_options_that_would_do_nothing_are_refused(cli):
    save_photo("p/a.png")
    for options in (("--shard-size", 5), ("--flip",), ("--filter", "adm"), ("--buckets",)):
        assert options[0] in cli.refuses("encode", "p", "-o", "t", *options, status=2)


def test_decode_files_takes_a_tokenizer(f8, f8_v1):
    f8.encode(photo()).save("t.npy")
    with pytest.raises(vqtok.VqtokError, match="not f8-v1"):
        vqtok.decode_files("t.npy", model=f8_v1)
    assert Image.open(vqtok.decode_files("t.npy", model=f8).output).size == (64, 48)


def test_decode_counts_what_is_not_tokens(cli):
    cli.ok("encode", save_photo("p/a.png").parent, "-o", "t", "--bare")
    write_files("t", {"notes.md": ""})
    assert cli.json("decode", "t", "-o", "out")["passed_over"] == {".md": 1}
