from pathlib import Path

import pytest
from conftest import ROOT

from vqtok import Recipe, UsageError


@pytest.mark.parametrize("path", sorted(ROOT.glob("[em]*/*.toml")), ids=lambda path: path.name)
def test_shipped_recipes_resolve_and_resolve_again_unchanged(path):
    recipe = Recipe.read(path).resolved()
    assert Recipe.of(recipe.model_dump(exclude_none=True)).resolved() == recipe


def test_flags_override_the_file():
    Path("r.toml").write_bytes(b"\xef\xbb\xbfsteps = 9\r\ngamma = 1\r\nseed = 4\r\n")
    recipe = Recipe.read("r.toml").override(minutes=2.0, gamma=0.0, seed=None)
    assert recipe.given() == {"minutes": 2.0, "gamma": 0.0, "seed": 4}


def test_an_empty_recipe_is_refused(cli, crops):
    Path("r.toml").touch()
    assert "no settings" in cli.refuses("train", crops, "--config", "r.toml", status=2)


def test_an_unknown_key_gets_the_nearest(cli, crops):
    Path("r.toml").write_text("codebok-size = 9")
    message = cli.refuses("train", crops, "--config", "r.toml", status=2)
    assert "r.toml" in message and "'codebook_size'" in message


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantizer": "fsq", "gradient": "rotation"}, "gradient"),
        ({"quantizer": "fsq", "lookup": "cosine"}, "lookup"),
        ({"quantizer": "fsq", "codebook_size": 512}, "levels decide"),
        ({"quantizer": "vq", "levels": [5, 5]}, "levels"),
        ({"levels": [1, 5]}, "levels"),
        ({"beta": 1.0}, "EMA"),
        ({"update": "loss", "ema_decay": 0.9}, "ema_decay"),
        ({"update": "loss", "beta": 0}, "beta"),
        ({"decoder_only": True}, "start_from"),
        ({"lookup": "cosine", "latent_dim": 1}, "cosine"),
        ({"crop_size": 30}, "multiple"),
        ({"encoder_widths": [8]}, "equally long"),
        ({"steps": True}, "steps"),
    ],
)
def test_senseless_combinations_are_refused(settings, cause):
    with pytest.raises(UsageError, match=cause):
        Recipe.of(settings).resolved()
