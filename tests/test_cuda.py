"""On a GPU: the CPU's results, by the faster paths."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import PHOTO, photo, tiny_recipe

import vqtok
from vqtok.stats.log import read_log
from vqtok.training.step import Learner

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", [info.name for info in vqtok.bundled_models()])
def test_tokens_and_pixels_agree_with_the_cpus(name):
    on_cpu = vqtok.load(name, "cpu", precision="fp32")
    on_gpu = vqtok.load(name, "cpu").to("cuda")
    on_gpu.tile_size = 400
    expected = on_cpu.encode(PHOTO)
    assert (on_gpu.encode(PHOTO).grid != expected.grid).sum() <= 1
    assert np.abs(np.array(on_gpu.decode(expected), int) - on_cpu.decode(expected)).max() <= 1


def test_auto_takes_the_gpu():
    assert vqtok.load().device.type == "cuda"


def test_without_triton_the_plain_lookup_serves(f8, monkeypatch):
    monkeypatch.setattr("vqtok.nn.lookup._fused_lookup", lambda device: None)
    assert (vqtok.load("f8", "cuda").encode(PHOTO).grid != f8.encode(PHOTO).grid).sum() <= 2


def test_jobs_agree_with_the_cpus(small_backbone):
    np.save("a.npy", np.stack([photo(64, 48, seed) for seed in range(50)]))
    tokens, figures = [], []
    for device in ("cpu", "cuda"):
        tokenizer = vqtok.load("f8", device)
        tokenizer.batch_pixels = 8 * 64 * 48
        vqtok.encode_files("a.npy", device, model=tokenizer, pack=True, flip=True)
        tokens.append(torch.stack([s["tokens"] for s in vqtok.TokenDataset(device, view=1)]))
        figures.append(
            vqtok.measure("a.npy", device=device, lpips=True, precision="fp32").figures()
        )
    assert (tokens[0] != tokens[1]).sum() <= 1
    for key in ("psnr", "ssim", "lpips"):
        assert figures[1][key] == pytest.approx(figures[0][key], rel=2e-3)


@pytest.mark.parametrize(
    "changes",
    [{}, {"optimizer": "adamw", "update": "loss"}, {"objective": "realism", "crop_size": 32}],
    ids=["soap", "adamw", "realism"],
)
def test_training_learns_in_a_graph_and_resumes(crops, small_backbone, changes):
    before = torch.cuda.get_rng_state()
    vqtok.train(crops, "run", tiny_recipe(steps=100, **changes), on_warning=pytest.fail)
    vqtok.train(crops, "run", vqtok.Recipe(steps=200), resume=True, on_warning=pytest.fail)
    log = read_log(Path("run/metrics.jsonl"))
    assert log[-1]["psnr"] > log[0]["psnr"] + 5 and torch.cuda.get_rng_state().equal(before)


def test_a_step_that_cannot_be_captured_runs_plainly(crops, monkeypatch):
    real, warnings = Learner._update, []
    monkeypatch.setattr(Learner, "_update", lambda self: real(self) + float(self._rate))
    assert vqtok.train(crops, "run", tiny_recipe(), on_warning=warnings.append).steps == 10
    assert len(warnings) == 1 and "No CUDA graph" in warnings[0]
    assert torch.rand(1, device="cuda").isfinite()
