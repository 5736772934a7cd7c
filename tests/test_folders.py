import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import files_in, photo, save_photo, torchrun
from PIL import Image

import vqtok


@pytest.fixture
def photos():
    for seed, name in enumerate(["a.png", "a.jpg", "B.PNG", "sub/c.webp"]):
        save_photo(f"photos/{name}", 24 + seed, 16, seed)
    for ignored in (".hidden.png", "__MACOSX/x.png", "sub/._c.webp"):
        save_photo(f"photos/{ignored}")
    Path("photos/notes.md").write_text("not an image")


def test_trees_are_mirrored_and_no_output_is_shared(cli, photos, f8):
    cli.ok("encode", "photos", "-o", "tokens")
    assert files_in("tokens") == [".vqtok.json", "B.npy", "a.jpg.npy", "a.png.npy", "sub/c.npy"]
    assert np.array_equal(np.load("tokens/a.jpg.npy"), f8.encode("photos/a.jpg").grid)
    cli.ok("decode", "tokens", "-o", "out")
    assert files_in("out") == ["B.png", "a.jpg.png", "a.png.png", "sub/c.png"]
    assert Image.open("out/sub/c.png").size == (27, 16)


def test_several_inputs_keep_apart(cli):
    for name in ("cats/train/1.png", "dogs/train/1.png", "loose.png"):
        save_photo(name)
    cli.ok("encode", "cats/train", "dogs/train", "loose.png", "-o", "t", "--format", "safetensors")
    expected = ["cats/train/1.safetensors", "dogs/train/1.safetensors", "loose.safetensors"]
    assert files_in("t")[1:] == expected
    assert "inside" in cli.refuses("encode", "cats", "cats/train", "-o", "u", status=2)


def test_several_files_go_beside_their_inputs(cli, photos):
    cli.ok("encode", "photos/a.png", "photos/a.jpg", "photos/B.PNG")
    cli.ok("encode", "photos/B.PNG", "--format", "safetensors")
    cli.ok("decode", "photos/a.png.npy", "photos/B.npy", "photos/B.safetensors")
    made = {"a.jpg.npy", "a.png.decoded.png", "B.npy.decoded.png", "B.safetensors.decoded.png"}
    assert made <= set(files_in("photos"))


def test_a_broken_image_is_named_and_the_rest_is_done(cli, photos):
    Path("photos/bad.jpg").write_bytes(b"junk")
    status, out, err = cli("encode", "photos", "-o", "tokens", "--json")
    assert (status, json.loads(out)["encoded"]) == (1, 4)
    assert err.count("\n") == 1 and "bad.jpg" in err
    Path("tokens/B.npy").write_bytes(b"junk")
    status, _, err = cli("decode", "tokens", "-o", "out")
    assert (status, len(files_in("out"))) == (1, 3) and "B.npy" in err


@pytest.mark.parametrize("options", [(), ("--bare",), ("--pack",)])
def test_a_rerun_does_only_what_is_missing_or_changed(cli, photos, options):
    def run():
        result = cli.json("encode", "photos", "-o", "tokens", *options)
        return result["encoded"], result["unchanged"]

    assert [run(), run()] == [(4, 0), (0, 4)]
    save_photo("photos/B.PNG", seed=9)
    save_photo("photos/B.bmp")
    os.utime("photos/a.png", (0, 0))
    assert [run(), run()] == [(2, 3), (0, 5)]
    assert cli.json("stats", "tokens", "-m", "f8")["images"] == 5


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        (("-m", "f4"), "f4-v2"),
        (("--size", 16), "--size none, not 16"),
        (("--background", "black"), "#000000"),
        (("--pack",), "npy, not pack"),
        (("--format", "safetensors", "--force"), "npy, not safetensors"),
    ],
)
def test_other_settings_are_refused_before_any_work(cli, photos, options, difference):
    cli.ok("encode", "photos", "-o", "tokens")
    save_photo("photos/new.png")
    assert difference in cli.refuses("encode", "photos", "-o", "tokens", *options)


def test_token_files_without_a_record_still_fix_the_model(cli, photos):
    cli.ok("encode", "photos/a.png", "-o", "tokens/z.npy", "-m", "f4")
    assert "f4-v2" in cli.refuses("encode", "photos", "-o", "tokens")


def test_a_picture_of_the_same_name_from_elsewhere_does_not_replace_tokens(cli):
    cli.ok("encode", save_photo("cats/1.png").parent, "-o", "tokens")
    before = Path("tokens/1.npy").read_bytes()
    status, _, err = cli("encode", save_photo("dogs/1.png", seed=1).parent, "-o", "tokens")
    assert status == 1 and "--force" in err
    assert Path("tokens/1.npy").read_bytes() == before
    shutil.move("cats", "moved")
    assert cli.json("encode", "moved", "-o", "tokens")["unchanged"] == 1


def test_an_input_array_is_not_replaced_by_its_tokens(cli):
    os.mkdir("data")
    np.save("data/a.npy", photo())
    assert cli("encode", "data", "-o", "data", "--force").status == 1
    assert np.array_equal(np.load("data/a.npy"), photo())


def test_decode_reruns_skip_what_is_done_and_keep_what_differs(cli, photos):
    cli.ok("encode", "photos", "-o", "tokens")
    cli.ok("decode", "tokens", "-o", "out")
    os.remove("out/B.png")
    assert cli.json("decode", "tokens", "-o", "out")["decoded"] == 1
    cli.ok("encode", "photos", "-o", "other", "-m", "f4")
    assert "another model" in cli.refuses("decode", "other", "-o", "out")
    save_photo("mine/B.png", seed=9)
    assert "--force" in cli.refuses("decode", "tokens", "-o", "mine")


def test_captions_stay_with_their_tokens(cli, photos):
    Path("photos/B.TXT").write_bytes("\ufeffcafé\r\nau lait\r\n".encode())
    cli.ok("encode", "photos", "-o", "tokens")
    assert vqtok.load_tokens("tokens/B.npy").info.texts == {"txt": "café\nau lait"}
    Path("photos/B.TXT").write_text("tea")
    assert cli.json("encode", "photos", "-o", "tokens")["encoded"] == 0
    assert vqtok.load_tokens("tokens/B.npy").info.texts == {"txt": "tea"}


def test_a_lone_photos_sidecar_stays_out_of_its_tokens(cli):
    Path("a.json").write_text('{"gps": [1, 2]}')
    cli.ok("encode", save_photo("a.png"))
    assert b"gps" not in Path("a.npy").read_bytes()


@pytest.mark.parametrize("options", [(), ("--pack",)])
def test_a_job_that_reads_nothing_leaves_nothing(cli, options):
    Path("bad.png").write_bytes(b"junk")
    assert cli("encode", "bad.png", "-o", "tokens/", *options).status == 1
    assert not Path("tokens").exists()


def test_size_is_recorded_and_decoded(cli):
    cli.ok("encode", save_photo("a.png", 90, 60), "--size", 32)
    info = vqtok.load_tokens("a.npy").info
    assert (info.source.width, info.source.height, info.preprocessing.resize) == (90, 60, 32)
    assert cli.json("decode", "a.npy")["size"] == [32, 32]


def test_quality_comes_from_a_fixed_sample(tiny_run):
    np.save("many.npy", np.random.default_rng(0).integers(256, size=(300, 4, 4, 3), dtype="u1"))
    a, b, everything = (
        vqtok.encode_files("many.npy", name, model=tiny_run, pack=True, metrics=metrics)
        for name, metrics in (("a", None), ("b", None), ("c", True))
    )
    assert a.measured == 3 and (everything.measured, a.psnr) == (300, b.psnr)


def test_two_ranks_write_what_one_process_does(cli, photos):
    cli.ok("encode", "photos", "-o", "one")
    result = json.loads(torchrun("-m", "vqtok", "encode", "photos", "-o", "two", "--json"))
    assert result["encoded"] == 4
    assert files_in("one") == files_in("two")
    assert all(Path("one", f).read_bytes() == Path("two", f).read_bytes() for f in files_in("one"))


@pytest.mark.parametrize("options", [(), ("--bare",), ("--pack",)])
def test_an_original_is_never_replaced_by_its_reconstruction(cli, options):
    save_photo("photos/a.png")
    cli.ok("encode", "photos", "-o", "tokens", *options)
    for force in ((), ("--force",)):
        assert "original" in cli.refuses("decode", "tokens", "-o", "photos", "-m", "f8", *force)


def test_a_bare_folder_refuses_the_wrong_model(cli):
    save_photo("photos/a.png")
    cli.ok("encode", "photos", "-o", "tokens", "--bare")
    assert "f8-v2" in cli.refuses("decode", "tokens", "-o", "out", "-m", "f4")
    assert "f8-v2" in cli.refuses("stats", "tokens/a.npy", "-m", "f16")
    assert cli.json("decode", "tokens", "-o", "unnamed")["models"] == ["f8-v2"]
    assert cli.json("decode", "tokens", "-o", "out", "-m", "f8")["decoded"] == 1
