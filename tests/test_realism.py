"""The dial, and model files of the second generation."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from conftest import contents, photo, save_photo

import vqtok
from vqtok.models.config import ModelConfig
from vqtok.models.file import fingerprint, read_model
from vqtok.nn import pieces


def sharpness(picture):
    return np.abs(np.diff(np.array(picture, int), axis=1)).mean()


def test_the_dial_runs_from_faithful_to_sharp_and_results_say_where_it_stood(cli, f8):
    cli.ok("encode", save_photo("a.png", 200, 150))
    soft, usual, sharp = (f8.decode("a.npy", realism=r) for r in (0, None, 1))
    assert sharpness(soft) < sharpness(usual) < sharpness(sharp)
    assert np.array_equal(usual, f8.decode("a.npy", realism=0.5))
    assert "at realism 0.5" in cli.ok("decode", "a.npy")
    assert cli.json("decode", "a.npy", "--force", "--realism", 1)["realism"] == 1
    faithful, default = cli.json("stats", "a.png", "--realism", 0), cli.json("stats", "a.png")
    assert (faithful["realism"], default["realism"]) == (0, 0.5)
    assert faithful["psnr"] > default["psnr"]


def test_a_model_without_the_dial_accepts_only_zero(cli, f8, f8_v1):
    cli.ok("encode", save_photo("a.png"), "-m", "f8-v1")
    assert "no realism dial" in cli.refuses("decode", "a.npy", "--realism", 0.5, status=2)
    assert cli.json("decode", "a.npy", "--realism", 0)["realism"] == f8_v1.realism == 0
    for realism in (-0.1, 1.1, float("nan")):
        with pytest.raises(vqtok.UsageError, match="out of range"):
            f8.decode_batch(torch.zeros(1, 1, 1, dtype=torch.int64), realism=realism)


def test_a_rerun_at_another_realism_keeps_no_stale_picture(cli):
    cli.ok("encode", save_photo("p/a.png").parent, "-o", "t")
    cli.ok("decode", "t", "-o", "out")
    assert cli.json("decode", "t", "-o", "out", "--realism", 0.25)["replaced"] == 1
    assert cli.json("decode", "t", "-o", "out", "--realism", 0.25)["unchanged"] == 1
    cli.ok("decode", "t", "-o", "fresh", "--realism", 0.25)
    assert contents("out") == contents("fresh")


@pytest.mark.parametrize("values", [1 << 12, 1 << 17])
def test_working_in_pieces_changes_no_result(f8, monkeypatch, values):
    monkeypatch.setattr(f8, "precision", "fp32")
    pixels = np.stack([photo(72, 88, seed) for seed in range(3)])
    grids, decoded = f8.round_trip(pixels, 1)
    monkeypatch.setattr(pieces, "_BAND_BYTES", values)
    assert np.array_equal(f8.encode_pixels(pixels), grids)
    assert np.abs(f8.decode_grids(grids, 72, 88, 1).astype(int) - decoded).max() <= 1


def test_the_encoders_kind_of_block_is_part_of_the_fingerprint(f8):
    model = read_model(f8.path)
    plain = ModelConfig(**model.info.config.model_dump() | {"encoder_kinds": None})
    assert fingerprint(plain, model.weights) != f8.fingerprint


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda f: f["config"].update(attention=True),
            "config.attention, which this vqtok does not",
        ),
        (lambda f: f["config"].update(decoder_kinds=None), "do not fit"),
        (lambda f: f["config"].update(has_dial=False), "no dial"),
        (lambda f: f.update(format_version=3), "Upgrade"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(change, cause):
    model = read_model(vqtok.load("f4").path)
    fields = json.loads(model.info.to_json())
    assert fields["format_version"] == 2
    change(fields)
    safetensors.numpy.save_file(model.weights, "m.safetensors", {"vqtok": json.dumps(fields)})
    with pytest.raises(vqtok.VqtokError, match=cause):
        vqtok.load("m.safetensors")


def test_stored_tokens_name_a_model_for_bare_grids(cli):
    cli.ok("encode", save_photo("p/a.png").parent, "-o", "k", "--pack", "-m", "f16-v1")
    cli.ok("encode", "p", "-o", "t", "-m", "k")
    np.save("g.npy", np.zeros((2, 2), int))
    for stored in ("k", "t", "t/a.npy"):
        assert cli.json("decode", "g.npy", "-m", stored, "--force")["models"] == ["f16-v1"]
    assert "does not name one model" in cli.refuses("decode", "g.npy", "-m", "g.npy")
