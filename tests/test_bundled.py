"""Stored tokens must keep their meaning. The token files in golden/ are never regenerated."""

from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, SHARED
from PIL import Image
from safetensors.numpy import load_file

import vqtok

GOLDEN = ROOT / "tests" / "golden"
NAMES = [info.name for info in vqtok.bundled_models()]


def pictures_of(name):
    """By realism. Those of the v2 models were made by the prototype that trained them."""
    if name.endswith("-v1"):
        return {0: GOLDEN / f"{name}.png"}
    return {realism: GOLDEN / f"{name}.realism-{realism}.png" for realism in (0, 0.4, 1)}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stored", [".npy", ".safetensors", ".pack"])
def test_stored_tokens_decode_to_their_picture(name, stored):
    for realism, expected in pictures_of(name).items():
        vqtok.decode_files(GOLDEN / f"{name}{stored}", "out/", realism=realism, precision="fp32")
        (picture,) = Path("out").iterdir()
        assert np.abs(np.array(Image.open(expected), int) - Image.open(picture)).max() <= 1


@pytest.mark.parametrize("name", NAMES)
def test_the_source_encodes_to_the_stored_tokens(name):
    tokens = vqtok.load(name, "cpu").encode(GOLDEN / "source.png")
    stored = vqtok.load_tokens(GOLDEN / f"{name}.npy")
    assert tokens.info == stored.info
    assert np.array_equal(tokens.grid, stored.grid)


@pytest.mark.parametrize("name", NAMES)
def test_flat_black_grey_and_white_come_back_to_the_edges(name):
    tokenizer, most = vqtok.load(name, "cpu"), {"f4-v2": 5, "f8-v2": 5, "f16-v2": 7}.get(name, 2)
    for level in (0, 128, 255):
        decoded = tokenizer.decode(tokenizer.encode(np.full((70, 100), level, np.uint8)))
        assert np.abs(np.array(decoded, int) - level).max() <= most


@pytest.mark.parametrize("info", vqtok.bundled_models(), ids=NAMES)
def test_each_models_recipes_give_its_network(info):
    base, steps = None, []
    for path in sorted((ROOT / "models").glob(f"{info.name}-stage*.toml")):
        recipe = vqtok.Recipe.read(path).resolved(base)
        base, steps = recipe.architecture(), [*steps, recipe.steps]
    assert base == info.config
    if info.name.endswith("-v2"):  # the prototype that trained them recorded no recipe
        assert steps == info.training["stage_steps"]
        return
    recorded = vqtok.Recipe.of(info.training["recipe"]).given()
    chosen = {key: value for key, value in recorded.items() if getattr(recipe, key) is not None}
    assert len(chosen) > 25 and chosen == {key: getattr(recipe, key) for key in chosen}


@pytest.mark.skipif(not SHARED.exists(), reason="needs the Kodak images")
@pytest.mark.parametrize(
    ("model", "psnr"), [("f4-v1", 31.56), ("f8-v1", 27.31), ("f16-v1", 24.23), ("f16-v2", 24.33)]
)
def test_quality_on_kodak(model, psnr):
    result = vqtok.encode_files(SHARED / "kodak", "tokens", model=model, metrics=True)
    assert result.psnr == pytest.approx(psnr, abs=0.02)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the weights as they were trained")
@pytest.mark.parametrize("name", ["f4-v2", "f8-v2", "f16-v2"])
def test_the_second_generation_has_exactly_its_trained_weights(name):
    trained = load_file(SHARED.parent / "v2" / f"{name}.weights.safetensors")
    bundled = load_file(vqtok.load(name).path)
    assert trained.keys() == bundled.keys()
    assert all(np.array_equal(trained[key], bundled[key]) for key in trained)
