"""Stored tokens must keep their meaning. The token files in golden/ are never regenerated."""

from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, SHARED
from PIL import Image

import vqtok

GOLDEN = ROOT / "tests" / "golden"
NAMES = [info.name for info in vqtok.bundled_models()]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stored", [".npy", ".safetensors", ".pack"])
def test_stored_tokens_decode_to_their_picture(name, stored):
    vqtok.decode_files(GOLDEN / f"{name}{stored}", "out/")
    (picture,) = Path("out").iterdir()
    expected = np.array(Image.open(GOLDEN / f"{name}.png"), int)
    assert np.abs(expected - Image.open(picture)).max() <= 1


@pytest.mark.parametrize("name", NAMES)
def test_the_source_encodes_to_the_stored_tokens(name):
    tokens = vqtok.load(name, "cpu").encode(GOLDEN / "source.png")
    stored = vqtok.load_tokens(GOLDEN / f"{name}.npy")
    assert tokens.info == stored.info
    assert np.array_equal(tokens.grid, stored.grid)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("level", [0, 128, 255])
def test_flat_black_grey_and_white_come_back_to_the_edges(name, level):
    tokenizer = vqtok.load(name, "cpu")
    decoded = tokenizer.decode(tokenizer.encode(np.full((70, 100), level, np.uint8)))
    assert np.abs(np.array(decoded, int) - level).max() <= 2


@pytest.mark.parametrize("name", NAMES)
def test_each_model_is_small_and_made_by_its_recipe(name):
    tokenizer = vqtok.load(name, "cpu")
    base = None
    for path in sorted((ROOT / "models").glob(f"{name.partition('-')[0]}-stage*.toml")):
        recipe = vqtok.Recipe.read(path).resolved(base)
        base = recipe.architecture()
    assert vqtok.Recipe.of(tokenizer.info.training["recipe"]) == recipe
    assert tokenizer.path.stat().st_size <= 10_000_000


@pytest.mark.skipif(not SHARED.exists(), reason="needs the Kodak images")
@pytest.mark.parametrize(("model", "psnr"), [("f4", 31.5), ("f8", 27.3), ("f16", 24.2)])
def test_quality_on_kodak(model, psnr):
    assert vqtok.encode_files(SHARED / "kodak", "tokens", model=model).psnr >= psnr
