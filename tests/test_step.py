"""The training step, its objectives, and the crops that it is given."""

import importlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    SHARED,
    photo,
    save_photo,
    small_lpips,
    tiny_recipe,
    torchrun,
    write_tiny_recipe,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from safetensors.torch import save_file

import vqtok
from vqtok.models.autoencoder import to_levels, to_unit_range
from vqtok.nn.blocks import convolve_by_product
from vqtok.nn.padding import ChannelsLastPad
from vqtok.stats.log import read_log
from vqtok.training.crops import Window
from vqtok.training.optimizer import Soap
from vqtok.training.step import Learner

CPU = torch.device("cpu")
REALISM = {"objective": "realism", "crop_size": 32, "batch_size": 3, "warmup_steps": 6}
# The real command, on the small backbone.
COMMAND = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import conftest, vqtok.cli, vqtok.training.job
vqtok.training.job.load_lpips = conftest.small_lpips
vqtok.cli.main()
"""


@pytest.mark.parametrize(
    "changes",
    [{"average": 0.9}, {"quantizer": "simvq"}, {"quantizer": "lfq", "latent_dim": None}, REALISM],
    ids=["vq", "simvq", "lfq", "realism"],
)
def test_the_step_reads_nothing_back(changes, monkeypatch):
    """A tensor on the meta device has no values, so any attempt to read one raises."""
    meta, recipe = torch.device("meta"), tiny_recipe(**changes, jitter=True).resolved()
    # Adam has no fused kernel there.
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)
    learner = Learner(recipe, meta, lpips=small_lpips())
    learner.network.quantizer._has_trained = True  # the one reading, before the first step
    window, rng = Window([[(photo(), 1.0)]], meta), np.random.default_rng(0)
    for step in range(5):
        learner.step(window.crops(3, 32, recipe, rng), step, step / 5)
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        learner.read_figures()


def test_a_parameter_without_a_gradient_stays_as_it_is():
    layers = [torch.nn.Conv2d(4, 4, 3) for _ in range(2)]
    parameters = [p for layer in layers for p in layer.parameters()]
    before, optimizer = [p.clone() for p in parameters], Soap(parameters, 0.1, 0.1, torch.float32)
    for step in range(1, 7):
        layers[0](torch.randn(1, 4, 5, 5)).sum().backward()
        optimizer.step()
        optimizer.update_preconditioner(step)
    assert [p.equal(b) for p, b in zip(parameters, before, strict=True)] == [
        False,
        False,
        True,
        True,
    ]


def test_crops_are_the_pictures_own_pixels_in_eight_orientations():
    pixels = np.arange(27, dtype=np.uint8).reshape(3, 3, 3)
    recipe, rng = vqtok.Recipe(transpose=True, flat_share=0.0), np.random.default_rng(0)
    window = Window([[(photo(), 0.0)], [(pixels, 1.0), (photo(), 0.0)]], CPU)
    found = {crop.tobytes() for crop in to_levels(window.crops(400, 3, recipe, rng)).numpy()}
    assert found == {np.rot90(x, k).tobytes() for x in (pixels, pixels[::-1]) for k in range(4)}


def test_flat_crops_include_saturated_colours_and_jitter_keeps_half_as_they_are():
    pixels, rng = photo(4, 4), np.random.default_rng(0)
    window = Window([[(pixels, 1.0)]], CPU)
    flat = to_levels(window.crops(500, 4, vqtok.Recipe(flat_share=0.9999), rng)).numpy().astype(int)
    assert (flat == flat[:, :1, :1]).all() and 0.05 < (
        np.ptp(flat[:, 0, 0], axis=1) > 230
    ).mean() < 0.4
    recipe = vqtok.Recipe(flat_share=0.0, flip=False, jitter=True)
    assert (
        0.35
        < (to_levels(window.crops(500, 4, recipe, rng)).numpy() == pixels).all((1, 2, 3)).mean()
        < 0.55
    )


def test_the_realism_stage_gives_a_model_a_dial_and_can_keep_its_tokens(
    cli, crops, tiny_run, small_backbone
):
    recipe = write_tiny_recipe("r.toml", **REALISM, steps=12)
    result = cli.json("train", crops, "--from", tiny_run, "--config", recipe, "--decoder-only")
    base, sharp = vqtok.load(tiny_run), vqtok.load("run")
    assert (sharp.fingerprint, sharp.realism) == (base.fingerprint, 0.5)
    assert result["before"]["lpips_sharp"] > 0 and result["validation"]["lpips_sharp"] > 0
    assert cli.json("train", crops, "--resume", "--steps", 13)["steps"] == 13
    tokens = base.encode(photo())
    faithful, half, full = (
        np.array(vqtok.load("run").decode(tokens, realism=r), int) for r in (0, 0.5, 1)
    )
    assert np.array_equal(faithful, base.decode(tokens))
    assert np.abs(half - (faithful + full) / 2).mean() < np.abs(full - faithful).mean() / 4
    assert read_log(Path("run/metrics.jsonl"))[-1]["adversarial_loss"] > 0


@pytest.mark.parametrize("more", [{}, REALISM, REALISM | {"decoder_only": True}])
def test_a_twin_survives_fine_tuning_and_deepening(crops, tiny_run, small_backbone, more):
    vqtok.train(
        crops, "sharp", tiny_recipe(**REALISM, steps=8, decoder_only=True), start_from=tiny_run
    )
    still = tiny_recipe(**more, steps=1, learning_rate=1e-30, decoder_blocks=(2,))
    vqtok.train(crops, "deeper", still, start_from="sharp")
    before, after = vqtok.load("sharp"), vqtok.load("deeper")
    grid = before.encode(photo()).grid
    for realism in (0, 0.3, 1):
        one, other = (np.array(t.decode(grid, realism=realism), int) for t in (before, after))
        assert np.abs(one - other).max() <= 1
    with pytest.raises(vqtok.UsageError, match="has_twin"):
        vqtok.train(crops, "lost", tiny_recipe(has_twin=False), start_from="sharp")


def test_killed_and_resumed_with_discriminators_is_bit_for_bit(crops, small_backbone):
    settings = REALISM | {"steps": 45, "average": 0.9, "checkpoint_minutes": 0.003}
    line = ["train", crops, "--config", write_tiny_recipe("r.toml", **settings)]
    log = Path("run/metrics.jsonl")
    with subprocess.Popen([sys.executable, "-c", COMMAND, *line]) as job:
        while job.poll() is None and not (log.exists() and len(read_log(log)) > 1):
            time.sleep(0.005)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    assert 0 < load_file("run/checkpoint.safetensors")["critic_optimizer.0.step"] < 45
    vqtok.train(crops, "run", resume=True)
    vqtok.train(crops, "unbroken", tiny_recipe(**settings))
    for file in ("checkpoint.safetensors", "model.safetensors"):
        resumed, unbroken = (load_file(f"{run}/{file}") for run in ("run", "unbroken"))
        assert all(resumed[name].tobytes() == unbroken[name].tobytes() for name in unbroken)


def test_the_realism_stage_runs_under_torchrun(crops):
    Path("command.py").write_text(COMMAND)
    recipe = write_tiny_recipe("r.toml", **REALISM, steps=8)
    result = json.loads(torchrun("command.py", "train", crops, "--config", recipe, "--json"))
    assert result["steps"] == 8 and read_log(Path("run/metrics.jsonl"))[0]["tokens"] == 2 * 3 * 64


def test_fine_tuning_keeps_the_dial_and_says_what_it_gained(cli):
    save_photo("p/a.png", 32, 32)
    line = ("train", "p", "--from", "f4", "--batch-size", 2, "--steps")
    out = cli.ok(*line, 1, "--learning-rate", 1e-30, "--decoder-only", "-o", "idle")
    assert "before: PSNR" in out and "nothing was gained" in out
    result = cli.json(*line, 12)
    assert result["gained"] and result["validation"]["psnr"] > result["before"]["psnr"]
    assert (
        vqtok.load("run").realism == 0.5 and "dial_loss" in read_log(Path("run/metrics.jsonl"))[0]
    )
    assert cli.json(*line, 13, "--resume")["before"] == result["before"]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the prototype")
def test_one_steps_losses_are_the_prototypes(monkeypatch, tmp_path):
    folder = SHARED.parent / "v2" / "prototype"
    monkeypatch.setenv("WORK", str(tmp_path))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    base, lpips = vqtok.load("f4-v2", "cpu"), small_lpips(widths=(8, 8, 256, 512, 8))
    renamed = {}
    for name, values in lpips.named_buffers():
        kind, number, part = [*name.split("_"), "", ""][:3]
        renamed[f"{part[:1] or 'lin'}{number}" if number else kind] = values.contiguous()
    save_file(
        {k: v for k, v in renamed.items() if k not in ("centre", "spread")}, "lpips.safetensors"
    )
    Path("base").symlink_to(SHARED.parent / "v2" / "f4-v2.weights.safetensors")
    table = json.loads((folder / "recipes.json").read_text())
    changes = {"from": "base", "compile": False, "batch_size": 4, "sharp_crops": 3}
    theirs = importlib.import_module("train").Run(
        table["common"] | table["f4-stage1"] | table["f4-v2"] | changes
    )

    recipe = vqtok.Recipe.read(ROOT / "models" / "f4-v2-stage2.toml").override(precision="fp32")
    ours = Learner(recipe.resolved(base.info.config), CPU, base.network, lpips)
    state = {name.replace(".u", ".direction"): v for name, v in theirs.critic.state_dict().items()}
    ours.objective.critic.load_state_dict(state)
    for weights in (theirs.adversarial, ours.objective.adversarial_weights):
        weights.copy_(torch.tensor([0.3, 0.2, 0.1]))
    pixels = to_unit_range(torch.from_numpy(np.stack([photo(32, 32, seed) for seed in range(4)])))
    gradients, *_, (distortion, commitment, _, distance, *critics) = theirs.gradients(pixels)
    ours.step(pixels, 0, 0.0)
    figures = ours.read_figures()[0]
    found = [sum(figures[f"{key}_loss"] for key in ("reconstruction", "ms_ssim", "colour"))]
    found += [figures[key] for key in ("commitment_loss", "lpips", "critic_loss", "gradient_norm")]
    norm = torch.nn.utils.get_total_norm(gradients)
    expected = [distortion, 0.9 * commitment, distance, sum(critics), norm]
    assert found == pytest.approx(list(map(float, expected)), rel=1e-4)


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.integers(1, 4), st.integers(1, 4))
def test_the_gpus_padding_has_torchs_values_and_gradients(margins, height, width):
    features = torch.randn(2, 3, height, width, requires_grad=True)
    ours = ChannelsLastPad.apply(features, margins)
    theirs = torch.nn.functional.pad(features, margins, mode="replicate")
    upstream = torch.randn_like(theirs)
    assert ours.equal(theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, features, upstream) for x in (ours, theirs))
    )


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (2, 1), (3, 1), (4, 2), (8, 4)])
def test_the_gpus_convolution_has_torchs_values(side, stride):
    arguments = torch.randn(2, 3, 12, 16), torch.randn(5, 3, side, side), torch.randn(5), stride
    expected = torch.nn.functional.conv2d(*arguments)
    torch.testing.assert_close(convolve_by_product(*arguments), expected, atol=1e-4, rtol=0)
