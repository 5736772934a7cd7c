"""Getting out: ONNX, sheets, and what generators write."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import files_in, photo, picture_bytes, tiny_recipe, write_files
from PIL import Image

import vqtok
from vqtok.models.autoencoder import to_unit_range


@pytest.mark.parametrize("model", ["f8", "fsq", "twin"])
def test_onnx_gives_torchs_results_on_sizes_that_the_export_never_saw(
    cli, crops, model, tiny_run, small_backbone, caplog
):
    if model == "fsq":
        recipe = tiny_recipe(levels=(2, 4, 5), codebook_size=None, latent_dim=None)
        vqtok.train(crops, "fsq", recipe)
    if model == "twin":
        recipe = tiny_recipe(
            objective="realism", decoder_only=True, crop_size=32, steps=8, warmup_steps=1
        )
        vqtok.train(crops, "twin", recipe, start_from=tiny_run)
    assert cli("export", model, "-o", "onnx/", "-q") == (0, "", "")
    assert all(record.levelname == "DEBUG" for record in caplog.records)  # pytest takes the log
    assert files_in("onnx") == ["decoder.onnx", "encoder.onnx"]
    assert b"site-packages" not in Path("onnx/encoder.onnx").read_bytes()
    encoder, decoder = (
        onnxruntime.InferenceSession(f"onnx/{part}coder.onnx") for part in ("en", "de")
    )
    tokenizer = vqtok.load(model, precision="fp32")
    assert encoder.get_modelmeta().custom_metadata_map["fingerprint"] == tokenizer.fingerprint
    for count, width, height in ((1, 1, 1), (3, 64, 64), (1, 203, 77), (2, 7, 90)):
        pixels = np.stack([photo(width, height, seed) for seed in range(count)]).transpose(
            0, 3, 1, 2
        )
        expected = tokenizer.encode_batch(torch.from_numpy(pixels)).numpy()
        (tokens,) = encoder.run(None, {"pixels": pixels})
        assert (tokens.dtype, tokens.shape) == (np.int64, expected.shape)
        assert (tokens != expected).sum() <= 1
        (decoded,) = decoder.run(None, {"tokens": expected})
        assert decoded.dtype == np.uint8
        assert np.abs(decoded.astype(int) - tokenizer.decode_batch(expected).numpy()).max() <= 1


@pytest.mark.filterwarnings("ignore")
def test_a_traced_network_looks_up_each_pictures_own_tokens(tiny):
    class Tokens(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = tiny.network

        def forward(self, pixels):
            return self.network(pixels)[1].indices

    example, other = (to_unit_range(torch.from_numpy(photo(seed=seed)[None])) for seed in (0, 1))
    for traced in (
        torch.jit.trace(Tokens(), example),
        torch.export.export(Tokens(), (example,)).module(),
    ):
        assert traced(other).equal(Tokens()(other)) and not traced(other).equal(traced(example))


@pytest.mark.parametrize(
    ("module", "extra", "line"),
    [
        ("onnxscript", "onnx", ("export", "f8", "-o", "onnx/")),
        ("huggingface_hub", "perceptual", ("stats", "p", "--lpips")),
        ("huggingface_hub", "perceptual", ("train", "p", "--objective", "realism")),
    ],
)
def test_a_missing_extra_is_named_before_any_work(cli, monkeypatch, module, extra, line):
    write_files("p", {"a.png": picture_bytes()})
    monkeypatch.setitem(sys.modules, module, None)
    assert f"'{extra}' extra" in cli.refuses(*line)


def test_samples_with_an_offset_and_extra_axes_go_on_one_sheet(cli, f8):
    grids = np.random.default_rng(0).integers(16384, size=(5, 2, 3))
    np.save("s.npy", (grids + 50257).reshape(1, 5, 6))
    line = ("decode", "s.npy", "-m", "f8-v2", "--shape", "2x3")
    assert "--offset" in cli.refuses(*line)
    line += ("--offset", 50257)
    assert cli.json(*line, "-o", "out")["images"] == len(files_in("out")) == 5
    assert cli.json(*line, "--sheet", "-o", "sheet.png")["size"] == [88, 44]
    expected = f8.decode_batch(torch.tensor(grids).flatten(1), (2, 3))[4].permute(1, 2, 0).numpy()
    assert np.abs(np.array(Image.open("sheet.png"), int)[24:40, 32:56] - expected).max() <= 1
    decoded = f8.decode_batch(np.load("s.npy")[0], (2, 3), offset=50257)
    assert np.array_equal(vqtok.contact_sheet(decoded), Image.open("sheet.png"))
    assert (f8.encode_batch(decoded, offset=9) == f8.encode_batch(decoded) + 9).all()
    with pytest.raises(vqtok.VqtokError, match=r"holds 50256, outside 50257\.\.66640"):
        f8.decode_batch(torch.tensor([[[50257, 50256]]]), offset=50257)
    assert "--limit" in cli.refuses(*line, "--sheet", "--max-pixels", 2000)
    assert cli.json(*line, "--sheet", "--limit", 2)["output"] == "s.decoded.png"
    assert cli.json("stats", *line[1:])["codes_used"] == len(np.unique(grids))


@pytest.mark.parametrize("verb", ["encode", "decode", "stats", "train", "export", "info", "models"])
def test_each_commands_help_has_examples(cli, verb):
    assert f"\n    vqtok {verb}" in cli.ok(verb, "--help").partition("Examples:")[2]
