import csv
import math
import re
from pathlib import Path

import numpy as np
import pytest
import pytorch_msssim
import torch
from conftest import photo, save_photo, tiny_recipe
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import vqtok
from vqtok.stats import quality


@pytest.fixture
def photos():
    for seed, size in enumerate([(200, 170), (33, 50), (5, 5)]):
        save_photo(f"photos/{seed}.png", *size, seed)


def test_psnr_agrees_with_scikit_image_on_decoded_files(cli, photos):
    encoded = cli.json("encode", "photos", "-o", "tokens", "--metrics")
    cli.ok("decode", "tokens", "-o", "out")
    pairs = [[np.asarray(Image.open(f"{f}/{n}.png")) for f in ("photos", "out")] for n in range(3)]
    expected = np.mean([peak_signal_noise_ratio(*pair) for pair in pairs])
    figures = cli.json("stats", "photos")
    assert figures["psnr"] == pytest.approx(expected, abs=0.02)
    assert encoded["psnr"] == pytest.approx(expected, abs=0.02)
    assert figures["mse"] == pytest.approx(
        np.mean([((a / 255 - b / 255) ** 2).mean() for a, b in pairs])
    )
    options = {"channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}
    ssim = np.mean([structural_similarity(*pair, **options) for pair in pairs[:2]])
    assert figures["ssim"] == pytest.approx(ssim, abs=1e-3)
    from_tokens = cli.json("stats", "tokens")
    assert from_tokens["psnr"] is None
    assert all(from_tokens[key] == figures[key] for key in ("perplexity", "bits_per_pixel"))


def test_small_images_give_nulls_and_say_what_was_possible(cli, photos):
    figures = cli.json("stats", "photos/2.png")
    assert (figures["ssim"], figures["ms_ssim"]) == (None, None)
    assert figures["possible_utilization"] == figures["utilization"] == 1 / 16384
    assert "Too few tokens" in cli.ok("stats", "photos/2.png")


def test_identical_pictures_are_capped():
    assert quality.psnr(quality.mse(photo(), photo())) == 100


@pytest.mark.parametrize("size", [(301, 263), (257, 256), (176, 161), (11, 11), (32, 32)])
def test_tiled_and_batched_metrics_equal_the_librarys(size):
    originals = np.stack([photo(*size), photo(*size, seed=1), np.full((*size[::-1], 3), 254, "u1")])
    noise = np.random.default_rng(0).normal(9, 20, originals.shape)
    noisy = (originals + noise).clip(0, 255).astype("u1")
    tensors = [torch.tensor(x).permute(0, 3, 1, 2).double() for x in (originals, noisy)]
    errors = quality.compare(originals, noisy, torch.device("cpu"))
    expected = pytorch_msssim.ssim(*tensors, size_average=False)
    assert [e.ssim for e in errors] == pytest.approx(expected.tolist(), abs=1e-4)
    expected = [None] * 3
    if min(size) > 160:
        expected = pytorch_msssim.ms_ssim(*tensors, size_average=False).tolist()
    assert [e.ms_ssim for e in errors] == pytest.approx(expected, abs=1e-4)


def test_usage_is_pooled(cli):
    np.save("t.npy", np.array([[[0, 0]], [[1, 2]]]))
    figures = cli.json("stats", "t.npy", "-m", "f8-v2")
    assert (figures["images"], figures["tokens"], figures["codes_used"]) == (2, 4, 3)
    assert (figures["entropy"], figures["perplexity"]) == pytest.approx((1.5, math.sqrt(8)))
    assert figures["bits_per_pixel"] == 14 / 64


def test_models_are_compared_and_never_pooled(cli, photos):
    fine, coarse = cli.json("stats", "photos", "-m", "f4", "-m", "f16")["models"]
    assert fine["psnr"] > coarse["psnr"]
    assert re.search(r"f4-v2 +f16-v2", cli.ok("stats", "photos", "-m", "f4", "-m", "f16"))
    for model in ("f4", "f8"):
        cli.ok("encode", "photos/1.png", "-m", model, "-o", f"mixed/{model}.npy")
    figures = cli.json("stats", "mixed")
    assert figures["codes_used"] is None
    assert [model["model"] for model in figures["models"]] == ["f4-v2", "f8-v2"]
    assert "f4-v2" in cli.refuses("stats", "mixed", "-m", "f8")


def test_models_of_one_name_are_told_apart(cli, photos, crops, tiny_run):
    vqtok.train(crops, tiny_run.name, tiny_recipe(steps=2), device="cpu")
    both = ("-m", str(tiny_run), "-m", tiny_run.name)
    for arguments in (both, ("photos", *both, "--csv", "rows.csv")):
        models = cli.json("stats", *arguments)["models"]
        names = {model["model"] for model in models}
        assert names == {f"tiny ({model['fingerprint'][:12]})" for model in models}
    assert {
        row["model"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())
    } == names


def test_bare_stats_shows_recorded_figures(cli, f8):
    assert cli.json("stats")["psnr"] == f8.info.validation["psnr"]


def test_arrays_that_could_be_either_are_asked_about(cli, crops):
    assert cli.json("stats", crops)["images"] == 40
    np.save("a.npy", photo()[..., 0])
    assert "--as images or --as tokens" in cli.refuses("stats", "a.npy", status=2)
    assert cli.json("stats", "a.npy", "--as", "images")["tokens"] == 6 * 8
    assert cli.json("stats", "a.npy", "--as", "tokens", "-m", "f8-v2")["tokens"] == 48 * 64


def test_names_stay_text_in_the_page_and_the_csv(cli):
    names = ["<img src=x onerror=alert(1)>.png", "=1+1.png", 'a,"b" é.png']
    for seed, name in enumerate(names):
        save_photo(f"photos/{name}", seed=seed)
    assert names[0] in cli.ok("stats", "photos", "--report", "r.html", "--csv", "r.csv")
    page = Path("r.html").read_text("utf-8")
    assert "<img src=x" not in page and "&lt;img src=x" in page
    assert all(uri.startswith("data:") for uri in re.findall(r'src="([^"]*)"', page))
    assert 'style="color: #' in page
    assert all(word in page for word in ("Worst", "Median", "Best", "Most used codes"))
    with open("r.csv", encoding="utf-8", newline="") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [names[0], "'=1+1.png", names[2]]
    assert "--force" in cli.refuses("stats", "photos", "--csv", "new.csv", "--report", "r.html")


def test_the_page_stays_bounded(tiny_run):
    sizes = []
    for count in (250, 2500):
        np.save("t.npy", np.random.default_rng(0).integers(32, size=(count, 2, 2)))
        vqtok.write_report(vqtok.measure("t.npy", models=tiny_run), "r.html", force=True)
        sizes.append(Path("r.html").stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]


def test_a_run_shows_its_curves(cli, tiny_run):
    assert "Perplexity" in cli.ok("stats", tiny_run, "--report", "r.html").split("Training")[1]
    assert 'alt="Reconstruction loss"' in Path("r.html").read_text("utf-8")
    assert cli.json("stats", tiny_run)["log"][-1]["step"] == 30
