"""Sizes, filters, buckets, crops and flips, and a pack of them as a data set."""

import io

import numpy as np
import pytest
from conftest import PHOTO, contents, files_in, photo, save_photo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import vqtok
from vqtok.images.options import ReadOptions
from vqtok.images.read import read_picture
from vqtok.stats.quality import mse, psnr


def adm_crop(image, side):
    """As described by Dhariwal and Nichol's guided-diffusion."""
    while min(image.size) >= 2 * side:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = side / min(image.size)
    pixels = np.array(
        image.resize([round(n * scale) for n in image.size], Image.Resampling.BICUBIC)
    )
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


@given(width=st.integers(9, 300), height=st.integers(9, 300), side=st.integers(1, 64))
def test_filters_are_those_of_pillow_and_of_adm(width, height, side):
    image = Image.fromarray(photo(width, height))
    assert np.array_equal(vqtok.read_image(image, size=side, filter="adm"), adm_crop(image, side))
    for name in ("lanczos", "bicubic", "bilinear"):
        expected = ImageOps.fit(image, (side + 3, side), Image.Resampling[name.upper()])
        found = vqtok.read_image(image, size=(side, side + 3), filter=name)
        assert np.abs(np.array(found, int) - expected).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_jpeg_is_scaled_by_its_decoder_to_nearly_the_same_picture(orientation):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.open(PHOTO).resize((1203, 801)).save(file, "JPEG", quality=92, exif=exif)
    whole = vqtok.read_image(file.getvalue())
    exact, fast = (np.array(vqtok.read_image(x, size=(48, 64))) for x in (whole, file.getvalue()))
    assert 46 < psnr(mse(exact, fast)) < 100
    assert np.array_equal(
        vqtok.read_image(file.getvalue(), size=48, filter="adm"), adm_crop(whole, 48)
    )


@given(
    width=st.integers(1, 2000), height=st.integers(1, 2000), side=st.sampled_from([128, 256, 512])
)
def test_a_bucket_keeps_the_token_count_and_nearly_the_shape(width, height, side):
    blank = np.zeros((height, width), np.uint8)
    rows, columns, _ = read_picture(blank, ReadOptions(side, buckets=True), "").pixels.shape
    assert rows % 16 == columns % 16 == 0 and 0.87 <= rows * columns / side**2 <= 1
    assert (
        abs(np.log(columns / rows) - np.clip(np.log(width / height), -np.log(4), np.log(4))) < 0.25
    )


def test_views_are_distinct_recorded_and_the_same_on_every_run(cli, f8):
    for seed in range(3):
        save_photo(f"p/{seed}.png", 64, 64, seed)
    line = (
        "encode",
        "p",
        "--pack",
        "--size",
        "32x48",
        "--filter",
        "bicubic",
        "--flip",
        "--crops",
        3,
    )
    assert cli.json(*line, "-o", "k")["tokens"] == 3 * 6 * 4 * 6
    cli.ok(*line, "-o", "again", "--workers", 0)
    assert contents("k") == contents("again")
    dataset = vqtok.TokenDataset("k")
    views = [dataset.read(0, view) for view in range(dataset.views)]
    assert len(dataset) == 3 and len({view.grid.tobytes() for view in views}) == 6
    centre = vqtok.read_image("p/0.png", size=(32, 48), filter="bicubic")
    assert np.array_equal(views[0].grid, f8.encode(centre).grid)
    assert np.array_equal(views[1].grid, f8.encode(ImageOps.mirror(centre)).grid)
    figures = cli.json("stats", "k")
    assert (figures["images"], figures["size"], figures["filter"]) == (3, [32, 48], "bicubic")
    assert "--crops 3, not 1" in cli.refuses(*line[:-2], "-o", "k")
    cli.ok("decode", "k", "-o", "out")
    assert files_in("out")[:2] == ["0.view0.png", "0.view1.png"] and len(files_in("out")) == 18

    drawn = {dataset[0]["tokens"].numpy().tobytes() for _ in range(80)}
    assert drawn == {view.grid.tobytes() for view in views}
    assert np.array_equal(
        vqtok.TokenDataset("k", view=3, offset=60_000)[0]["tokens"], views[3].grid + 60_000
    )


def test_hashed_splits_part_the_pictures_and_stay_as_the_pack_grows(tiny):
    pixels = np.random.default_rng(0).integers(256, size=(400, 4, 4, 3), dtype="u1")
    members = []
    for count in (200, 400):
        np.save("a.npy", pixels[:count])
        vqtok.encode_files("a.npy", "k", model=tiny, pack=True, flip=True, shard_size=150)
        splits = ("train", "validation", "test")
        members.append(
            [{s["name"] for s in vqtok.TokenDataset("k", split=split)} for split in splits]
        )
    assert all(small < large for small, large in zip(*members, strict=True))
    assert sum(map(len, members[1])) == len(set.union(*members[1])) == 400
    assert 340 < len(members[1][0]) < 380
