"""The library leaves its host program as it found it."""

import copy
import json
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import photo, save_photo, tiny_recipe, torchrun
from torch import nn

import vqtok

SETTINGS_CHECK = """
import sys, numpy as np, torch, vqtok
from concurrent.futures import ThreadPoolExecutor
b = torch.backends
owners = (b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul)
owners += (b.mkldnn, b.mkldnn.conv, b.mkldnn.matmul)

def settings():
    # Also as they follow a change above them, which shows which are inherited.
    seen, root = [b.cudnn.benchmark, b.cudnn.deterministic], b.fp32_precision
    for b.fp32_precision in ("ieee", "tf32", "none", root):
        seen += [owner.fp32_precision for owner in owners]
    return seen

tokenizer = vqtok.load("f8", sys.argv[1])
pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype="u1")
expected = tokenizer.encode(pixels).grid
b.cudnn.benchmark = True
for b.fp32_precision in ("none", "tf32", "bf16", "none"):
    before = settings()
    with ThreadPoolExecutor(4) as pool:
        grids = list(pool.map(lambda _: tokenizer.encode(pixels).grid, range(16)))
    assert settings() == before and all((grid == expected).all() for grid in grids)
assert b.cudnn.allow_tf32 in (True, False)  # torch.export reads it, and it raises on mixed settings
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_torchs_settings_end_as_they_began_from_any_number_of_threads(device):
    line = [sys.executable, "-c", SETTINGS_CHECK, device]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_job_draws_from_or_reseeds_the_hosts_generators(crops, monkeypatch):
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    for name in (
        "manual_seed",
        "set_rng_state",
    ):  # saving and restoring would undo other threads' draws
        monkeypatch.setattr(torch, name, pytest.fail)
        monkeypatch.setattr(torch.random, name, pytest.fail)
    vqtok.train(crops, "run", tiny_recipe(jitter=True))
    vqtok.encode_files(crops, "k", model="run", pack=True, size=16, crops=2)
    vqtok.decode_files("k", "out")
    vqtok.measure("out", models="run")
    assert state() == before


def test_the_hosts_default_dtype_and_grad_mode_change_nothing(f8, crops):
    expected = f8.encode(photo())
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            tokenizer = vqtok.load("f8")
            assert np.array_equal(tokenizer.encode(photo()).grid, expected.grid)
        assert np.array_equal(tokenizer.decode(expected), f8.decode(expected))
        with torch.no_grad():
            assert vqtok.train(crops, "run", tiny_recipe(steps=2)).steps == 2
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_job_works_alone_in_a_distributed_program_unless_asked(crops, tiny_run):
    Path("host.py").write_text(f"""
import json, torch, torch.distributed as dist, vqtok
dist.init_process_group("gloo")
crops, model, recipe = {str(crops)!r}, {str(tiny_run)!r}, vqtok.Recipe(**{tiny_recipe().given()})
if dist.get_rank() == 0:
    vqtok.encode_files(crops, "alone", model=model, pack=True)
    vqtok.decode_files("alone", "out")
    vqtok.train(crops, "run", recipe)
dist.barrier()
shared = vqtok.encode_files(crops, "k", model=model, pack=True, shard_size=7, distributed=True)
decoded = vqtok.decode_files("k", "both", distributed=True)
batches = [None, None]
dist.all_gather_object(batches, list(vqtok.BucketSampler(vqtok.TokenDataset("k"), 6)))
if dist.get_rank() == 0:
    print(json.dumps([shared.encoded, decoded.decoded, batches]))
dist.destroy_process_group()
""")
    encoded, decoded, (first, second) = json.loads(torchrun("host.py"))
    assert encoded == decoded == len(list(Path("both").iterdir())) == 40
    assert len(first) == len(second) == 4
    assert {index for batch in first + second for index in batch} == set(range(40))


def test_a_tokenizer_inside_a_module_stays_frozen_and_exact():
    tokenizer, pixels = vqtok.load("f8"), torch.from_numpy(photo()[None]).permute(0, 3, 1, 2)
    expected = tokenizer.encode_batch(pixels)
    parent = nn.ModuleDict({"tokenizer": tokenizer, "head": nn.Linear(2, 2)})
    parent.apply(lambda module: hasattr(module, "weight") and nn.init.zeros_(module.weight))
    parent.to(torch.bfloat16).train()
    assert parent["head"].weight.dtype == torch.bfloat16
    assert not any(parameter.requires_grad for parameter in tokenizer.parameters())
    for twin in (parent, copy.deepcopy(parent), pickle.loads(pickle.dumps(parent))):
        assert twin["tokenizer"](pixels).equal(expected) and twin["tokenizer"].name == "f8-v2"
    assert tokenizer.to("meta") is tokenizer and tokenizer.codebook.shape == (16384, 9)
    assert tokenizer.device.type == "meta"


def test_a_network_that_was_cast_is_refused():
    tokenizer = vqtok.load("f8")
    nn.Sequential(tokenizer.network).bfloat16()
    with pytest.raises(vqtok.VqtokError, match=r"cast to torch\.bfloat16"):
        tokenizer.encode(save_photo("a.png"))


def test_threads_load_and_decode_side_by_side(f8):
    tokens = f8.encode(photo())
    with ThreadPoolExecutor(3) as pool:
        pictures = list(pool.map(lambda r: np.array(f8.decode(tokens, realism=r)), [0, 1] * 4))
    assert all(np.array_equal(picture, pictures[n % 2]) for n, picture in enumerate(pictures))
    assert not np.array_equal(*pictures[:2])
