import json
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from conftest import (
    ROOT,
    TINY,
    command,
    files_in,
    photo,
    save_photo,
    tiny_recipe,
    torchrun,
    write_tiny_recipe,
)

import vqtok
from vqtok.models.autoencoder import to_levels
from vqtok.models.file import read_model
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Selection
from vqtok.stats.log import read_log
from vqtok.training.checkpoint import RunFolder
from vqtok.training.data import TrainingData
from vqtok.training.inventory import Inventory
from vqtok.training.optimizer import Soap
from vqtok.training.step import Learner


def checkpoint_step(run):
    return RunFolder(Path(run)).read_checkpoint()[0].step


def training_data(path, recipe):
    inventory = Inventory(Scan([Path(path)], Selection()), Path(), pytest.fail)
    return TrainingData(inventory, recipe.resolved(), torch.device("cpu"))


def interrupt(number, *arguments):
    """Send a signal once the run has logged a few steps. Returns its status and stderr."""
    log = Path("run/metrics.jsonl")
    with subprocess.Popen(command(*arguments, "-o", "run"), stderr=subprocess.PIPE) as job:
        while job.poll() is None and not (log.exists() and len(read_log(log)) > 1):
            time.sleep(0.005)
        job.send_signal(number)
        errors = job.communicate()[1].decode()
    return job.returncode, errors


def test_a_short_run_learns_and_uses_its_codebook(cli, crops):
    result = cli.json("train", crops, "--config", write_tiny_recipe("r.toml"), "--steps", 300)
    expected = ["checkpoint.safetensors", "metrics.jsonl", "model.safetensors", "samples.png"]
    assert (files_in("run"), result["steps"], result["held_out"]) == (expected, 300, True)
    log = read_log(Path("run/metrics.jsonl"))
    assert {"commitment_loss", "quantization_error", "norm_ratio", "revived"} <= log[0].keys()
    figures = cli.json("stats", crops, "-m", "run")
    assert figures["psnr"] > max(22, log[0]["psnr"] + 8)
    assert figures["utilization"] >= 0.8


@pytest.mark.parametrize(
    "changes",
    [
        {"gradient": "rotation", "lookup": "cosine"},
        {"gradient": "unscaled-rotation", "update": "loss", "start": "uniform", "revival": False},
        {"update": "loss", "lookup": "cosine", "optimizer": "adamw", "precision": "fp32"},
        {"levels": (4, 3, 3), "codebook_size": None, "latent_dim": None},
        {"quantizer": "lfq", "latent_dim": None, "average": 0.9},
        {"quantizer": "simvq", "scales": (1.0, 0.5), "transpose": True, "jitter": True},
        {"encoder_kinds": ("gated",), "decoder_kinds": ("gated",), "colour_weight": 1.0},
        {"stride": 16, "ms_ssim_weight": 0.1, "crop_size": 48},
        {"levels": (42, 42, 42), "codebook_size": 42**3, "latent_dim": 3},
    ],
)
def test_every_variant_encodes_decodes_and_measures(cli, crops, changes):
    vqtok.train(crops, "run", tiny_recipe(**changes))
    psnr = cli.json("encode", save_photo("a.png", 21, 13), "-m", "run")["psnr"]
    assert np.load("a.npy").itemsize == (4 if changes.get("codebook_size") else 2)
    assert cli.json("decode", "a.npy", "-m", "run")["size"] == [21, 13]
    assert cli.json("stats", "a.png", "-m", "run")["psnr"] == psnr


def test_a_step_is_the_same_share_of_any_kernels_initial_weights():
    kernels = [torch.nn.Conv2d(width, 8, 3, bias=False).weight for width in (16, 256)]
    before = [kernel.detach().clone() for kernel in kernels]
    for kernel in kernels:
        kernel.grad = torch.randn_like(kernel)
    Soap(kernels, 1e-3, 0.0, torch.float32).step()
    narrow, wide = ((k - b).norm() / b.norm() for k, b in zip(kernels, before, strict=True))
    assert 0.9 < wide / narrow < 1.1


def test_defaults_cope_with_one_tiny_image_and_a_broken_one(cli):
    save_photo("photos/a.png", 5, 7)
    Path("photos/bad.png").write_bytes(b"junk")
    status, out, err = cli("train", "photos", "--steps", 2, "--codebook-size", 16, "--json")
    assert (status, json.loads(out)["held_out"]) == (1, False)
    assert err.count("bad.png") == 1
    assert "no readable images" in cli("train", "photos/bad.png", "-o", "other").err


@pytest.mark.parametrize(
    "changes",
    [{"memory_gb": 4e-5}, {"optimizer": "adamw", "update": "loss"}],
    ids=["soap", "adamw"],
)
def test_killed_and_resumed_equals_unbroken_bit_for_bit(cli, crops, changes):
    recipe = write_tiny_recipe("r.toml", steps=160, checkpoint_minutes=0.0005, **changes)
    line = ("train", crops, "--config", recipe)
    assert interrupt(signal.SIGKILL, *line)[0] == -signal.SIGKILL
    assert 0 < checkpoint_step("run") < 160
    cli.ok(*line, "-o", "run", "--resume")
    cli.ok(*line, "-o", "unbroken")
    for file in ("checkpoint.safetensors", "model.safetensors"):
        resumed, unbroken = (
            safetensors.numpy.load_file(f"{run}/{file}") for run in ("run", "unbroken")
        )
        assert {n: v.tobytes() for n, v in resumed.items()} == {
            n: v.tobytes() for n, v in unbroken.items()
        }
    steps = [
        [e["step"] for e in read_log(Path(run, "metrics.jsonl"))] for run in ("run", "unbroken")
    ]
    assert steps[0] == steps[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint(crops, number):
    status, errors = interrupt(
        number, "train", crops, "--config", write_tiny_recipe("r.toml", steps=10**6)
    )
    assert status == 1 and "--resume" in errors and "Traceback" not in errors
    assert checkpoint_step("run") >= 25


def test_a_finished_model_is_never_lost(cli, crops):
    line = ("train", crops, "--config", write_tiny_recipe("r.toml"))
    cli.ok(*line)
    cli.ok("encode", save_photo("a.png"), "-m", "run")
    cli.ok("decode", "a.npy", "-m", "run", "-o", "before.png")
    assert "--resume" in cli.refuses(*line)
    assert "seed" in cli.refuses(*line, "--resume", "--seed", 5, status=2)
    assert "other images" in cli.refuses("train", "a.png", "--resume")
    assert cli.json(*line, "--resume")["kept_model"] is None
    assert cli.json(*line, "--resume", "--steps", 20)["steps"] == 20
    cli.ok(*line, "--force", "--seed", 5)
    assert len(list(Path("run").glob("model*.safetensors"))) == 3
    cli.ok("decode", "a.npy", "-m", "run", "-o", "after.png")
    assert Path("before.png").read_bytes() == Path("after.png").read_bytes()


def test_fine_tuning(cli, crops, f8_v1):
    f8 = f8_v1
    cli.ok("encode", save_photo("a.png"), "-m", "f8-v1")
    line = ("train", crops, "--from", "f8-v1", "--steps", 3, "--batch-size", 2)
    assert cli.json(*line, "--decoder-only", "-o", "decoder")["fingerprint"] == f8.fingerprint
    assert (
        read_model(Path("decoder/model.safetensors")).info.weights_sha256 != f8.info.weights_sha256
    )
    assert cli.json("decode", "a.npy", "-m", "decoder")["models"] == ["decoder"]
    whole = cli.json(*line, "-o", "whole")
    assert whole["fingerprint"] != f8.fingerprint and whole["validation"]["psnr"] > 24
    assert "stride" in cli.refuses(*line, "--stride", 4, status=2)
    assert "revival" in cli.refuses(*line, "--decoder-only", "--revival", status=2)


def test_fine_tuning_can_deepen_the_decoder_without_changing_its_pictures(crops, f8):
    deeper = [count + 1 for count in f8.info.config.decoder_blocks]
    recipe = vqtok.Recipe(steps=1, batch_size=2, learning_rate=1e-30, decoder_only=True)
    vqtok.train(crops, "run", recipe.override(decoder_blocks=deeper), start_from="f8")
    tuned, tokens = vqtok.load("run", precision="fp32"), f8.encode(save_photo("a.png"))
    assert list(tuned.info.config.decoder_blocks) == deeper
    assert np.array_equal(tuned.decode(tokens), vqtok.load(f8, precision="fp32").decode(tokens))
    for blocks in ([0, 32], [32], [32, 32, 32]):
        with pytest.raises(vqtok.VqtokError, match="decoder_blocks"):
            vqtok.train(crops, "other", recipe.override(decoder_blocks=blocks), start_from="f8")


def test_a_collapse_is_announced_with_its_cause(crops):
    warnings = []
    classic = vqtok.Recipe.read(ROOT / "examples" / "classic.toml")
    recipe = classic.override(**TINY | {"codebook_size": 512, "steps": 125})
    vqtok.train(crops, "run", recipe, on_warning=warnings.append)
    assert len(warnings) == 1 and "uniform start" in warnings[0]


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(crops, monkeypatch):
    real_step = Learner.step

    def poisoned(self, batch, step, progress):
        if step == 5:
            self.network.encoder.project.bias.data.fill_(torch.nan)
        return real_step(self, batch, step, progress)

    monkeypatch.setattr(Learner, "step", poisoned)
    with pytest.raises(vqtok.VqtokError, match="not finite at step 6"):
        vqtok.train(crops, "run", tiny_recipe(checkpoint_minutes=1e-9))
    assert checkpoint_step("run") == 5 and not Path("run/model.safetensors").exists()
    monkeypatch.setattr(Learner, "step", real_step)
    assert vqtok.train(crops, "run", resume=True).steps == 10


def test_streaming_visits_every_image_but_the_held_out_ones():
    np.save(
        "levels.npy",
        np.arange(100, dtype=np.uint8)[:, None, None, None].repeat(16, 1).repeat(16, 2),
    )
    recipe = tiny_recipe(memory_gb=2e-5, flat_share=0.0, validation_images=10)
    data = training_data("levels.npy", recipe)
    batches = [to_levels(data.batch(step)).numpy() for step in range(100)]
    held_out = {int(pixels[0, 0, 0]) for _, pixels in data.validation}
    assert data.streams and len(held_out) == 10
    assert set(np.unique(batches).tolist()) == set(range(100)) - held_out
    assert np.array_equal(to_levels(data.batch(17)), batches[17])
    data.close()


def test_two_ranks_end_with_identical_codebooks(crops):
    # The real command, with a hook that lets each rank save what it holds at the end.
    Path("ranks.py").write_text("""
import os, safetensors.numpy
from vqtok.cli import main
from vqtok.training.step import Learner
state = Learner.state
def saving(self):
    safetensors.numpy.save_file({n: v.copy() for n, v in state(self).items()}, os.environ["RANK"])
    return state(self)
Learner.state = saving
main()
""")
    recipe = write_tiny_recipe("r.toml", steps=60, codebook_size=128)
    result = json.loads(torchrun("ranks.py", "train", crops, "--config", recipe, "--json"))
    first, second = (safetensors.numpy.load_file(rank) for rank in "01")
    assert all(np.array_equal(first[name], second[name]) for name in first)
    log = read_log(Path("run/metrics.jsonl"))
    assert sum(entry["revived"] for entry in log) > 0 and log[0]["tokens"] == 2 * 16 * 16
    model = read_model(Path(result["model"]))
    assert np.array_equal(model.weights["quantizer.codebook"], second["network.quantizer.codebook"])
    assert vqtok.load("run").encode(photo()).grid.shape == (12, 16)


def test_validation_during_a_run_is_logged_and_drawn_and_changes_no_weight(cli, crops):
    recipe = write_tiny_recipe("r.toml", steps=110, average=0.9)
    often = cli.json("train", crops, "--config", recipe, "--validate-every", 40)
    never = cli.json("train", crops, "--config", recipe, "--validate-every", 999, "-o", "other")
    assert often["fingerprint"] == never["fingerprint"]
    log = read_log(Path("run/metrics.jsonl"))
    curve = {entry["step"]: entry["validation_psnr"] for entry in log if "validation_psnr" in entry}
    assert list(curve) == [50, 100, 110] and curve[50] < curve[110]
    assert curve[110] == pytest.approx(often["validation"]["psnr"])
    assert "Held-out PSNR" in cli.ok("stats", "run", "--report", "r.html")
    assert 'alt="Held-out PSNR (dB)"' in Path("r.html").read_text()


def test_one_command_starts_a_run_and_survives_a_requeue_with_its_tensorboard(cli, crops):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    recipe = write_tiny_recipe("r.toml", steps=160)
    line = ("train", crops, "--config", recipe, "--resume", "--log", "tensorboard")
    assert "no checkpoint, so a run starts" in interrupt(signal.SIGTERM, *line)[1]
    assert 0 < checkpoint_step("run") < 160
    time.sleep(1)  # TensorBoard orders its files by the second in which they began
    finished = cli.json(*line)
    assert cli.json(*line) == finished and finished["steps"] == 160
    log, events = read_log(Path("run/metrics.jsonl")), EventAccumulator("run/tensorboard").Reload()
    for tag, key in (("train/loss", "loss"), ("validation/psnr", "validation_psnr")):
        expected = {entry["step"]: entry[key] for entry in log if key in entry}
        assert {e.step: e.value for e in events.Scalars(tag)} == pytest.approx(expected)
        assert len(expected) >= 7
    Path("run/checkpoint.safetensors").unlink()
    assert "Pass --force to start over" in cli.refuses(*line)
