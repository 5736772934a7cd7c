"""Measures that compare with papers: LPIPS, saved pictures, and other tokenizers' pictures."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import command, files_in, photo, save_photo, small_lpips, tiny_recipe, write_files
from PIL import Image

import vqtok
from vqtok.stats import lpips


@pytest.fixture
def photos():
    for seed, name in enumerate(["a.png", "a.jpg", "sub/b.png"]):
        save_photo(f"p/{name}", 60 + seed, 40, seed)


def test_lpips_in_tiles_is_lpips_of_the_whole(monkeypatch):
    model = small_lpips()
    originals, others = (np.stack([photo(357, 301, seed + n) for n in (0, 1)]) for seed in (0, 1))
    whole = model.compare(originals, others)
    monkeypatch.setattr(lpips, "_TILE", 5)
    assert model.compare(originals, others) == pytest.approx(whole, rel=1e-5)
    assert min(whole) > 0 and model.compare(originals, originals) == [0, 0]
    assert model.compare(originals[:, :15], others[:, :15]) == [None, None]


def test_lpips_reaches_the_json_the_table_and_the_page(cli, photos, small_backbone):
    assert cli.json("stats", "p")["lpips"] is None
    figures = cli.json("stats", "p", "--lpips", "--csv", "r.csv", "--report", "r.html")
    assert figures["lpips"] > 0 and sum(figures["code_counts"]) == figures["tokens"]
    assert "lpips" in Path("r.csv").read_text() and "Spread of LPIPS" in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("cache", "cause"), [("empty", "the network"), ("p/a.png/hub", "(Not a directory). Set HF_HUB")]
)
def test_lpips_without_its_backbone_names_the_cause(photos, monkeypatch, tmp_path, cache, cause):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run(command("stats", "p", "--lpips"), capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and cause in done.stderr


def test_saved_pictures_are_the_measured_ones_and_score_the_same_again(cli, photos, f8):
    line = ("stats", "p", "--size", 32, "--filter", "adm", "--save", "out")
    figures = cli.json(*line)
    assert (figures["size"], figures["filter"]) == (32, "adm")
    assert (
        files_in("out/originals")
        == files_in("out/f8-v2")
        == ["a.jpg.png", "a.png.png", "sub__b.png"]
    )
    original = vqtok.read_image("p/sub/b.png", size=32, filter="adm")
    assert np.array_equal(Image.open("out/originals/sub__b.png"), original)
    for originals in (("out/originals",), line[1:6]):
        again = cli.json("stats", *originals, "--against", "out/f8-v2")
        assert (again["model"], again["tokens"]) == ("f8-v2", None)
        assert [again[key] for key in ("psnr", "ssim")] == pytest.approx(
            [figures["psnr"], figures["ssim"]]
        )
    assert "--force" in cli.refuses(*line)
    Path("p/a.jpg").unlink()
    assert cli.json(*line, "--force")["replaced"] == 6 and len(files_in("out")) == 4
    assert "also an input" in cli.refuses("stats", "out/originals", "--save", "out", "--force")
    write_files("out/f8-v2", {"mine.txt": "notes"})
    assert "not written by vqtok" in cli.refuses(*line, "--force")


def test_against_pairs_by_name_and_refuses_what_does_not_pair(cli, photos):
    shutil.copytree("p", "theirs")
    Image.open("p/sub/b.png").save("theirs/sub/b.webp", lossless=True)
    Path("theirs/sub/b.png").unlink()
    line = ("stats", "p", "--against", "theirs")
    ours, theirs = cli.json(*line, "-m", "f16", "--report", "r.html")["models"]
    assert ours["psnr"] < theirs["psnr"] == 100 and "theirs" in cli.ok(*line)
    save_photo("theirs/sub/b.webp", 32, 32)
    assert "is 32x32" in cli.refuses(*line)
    Path("theirs/a.jpg").unlink()
    assert "p/a.jpg: has no reconstruction" in cli.refuses(*line)


def test_repeated_realisms_and_reconstructions_stand_side_by_side(cli, photos):
    models = ("-m", "f8-v2", "-m", "f8-v1", "--realism", 0, "--realism", 1)
    together = cli.json("stats", "p", *models, "--save", "out")["models"]
    names = ["f8-v2 at realism 0", "f8-v2 at realism 1", "f8-v1"]
    assert [one["model"] for one in together] == names
    for one in together[:2]:
        assert one["psnr"] == cli.json("stats", "p", "--realism", one["realism"])["psnr"]
    for realism, folder in enumerate(("a", "b")):
        shutil.copytree(f"out/f8-v2_at_realism_{realism}", f"{folder}/out")
    line = ("stats", "p", "--against", "a/out", "--against", "b/out", "--report", "r.html")
    scores = {one["model"]: one["psnr"] for one in cli.json(*line)["models"]}
    assert scores == pytest.approx({"a/out": together[0]["psnr"], "b/out": together[1]["psnr"]})
    assert "--size: takes one" in cli.refuses("stats", "p", "--size", 8, "--size", 9, status=2)


def test_runs_are_drawn_together(cli, crops, tiny_run):
    vqtok.train(crops, "other", tiny_recipe())
    out = cli.ok("stats", tiny_run, "other", "--report", "r.html")
    assert out.count("other ") > 5 and Path("r.html").read_text().count('alt="Loss"') == 1
    assert list(cli.json("stats", tiny_run, "other")["logs"]) == ["tiny", "other"]
