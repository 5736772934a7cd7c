import os
import pickle
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    command,
    contents,
    files_in,
    photo,
    picture_bytes,
    samples_of,
    save_photo,
    shards_of,
    tar_bytes,
    torchrun,
    zero_first_tokens,
)
from PIL import Image
from torch.utils.data import DataLoader

import vqtok

png = picture_bytes


def write_tar(path, members):
    Path(path).write_bytes(tar_bytes(members))


def test_each_grid_keeps_its_name_and_size(cli, f8):
    sizes = {"a.png": (9, 30), "sub/b.png": (40, 17), "sub/b.bmp": (1, 1)}
    for name, size in sizes.items():
        save_photo(f"photos/{name}", *size)
    cli.ok("encode", "photos", "-o", "pack", "--pack", "--shard-size", 2)
    dataset = vqtok.TokenDataset("pack")
    assert {sample["name"] for sample in dataset} == set(sizes)
    for sample in dataset:
        assert sample["tokens"].dtype == torch.int64
        assert np.array_equal(sample["tokens"], f8.encode(f"photos/{sample['name']}").grid)
    assert dataset[-1]["name"] == "sub/b.png"
    assert "model.safetensors" not in files_in("pack")
    cli.ok("decode", "pack", "-o", "out")
    decoded = {name: Image.open(f"out/{name}").size for name in files_in("out")}
    assert decoded == {"a.png": (9, 30), "sub/b.png.png": (40, 17), "sub/b.bmp.png": (1, 1)}


def test_captions_stay_aligned_after_a_broken_image(cli):
    members = {"0.txt": b"zero", "0.png": png(0), "1.png": b"junk", "1.txt": b"one"}
    members |= {
        "2.png": png(2),
        "3.left.png": png(3),
        "3.json": b"{}",
        "2.cls": b"7",
        "4.png": png(4),
    }
    write_tar("s.tar", members | {"../escape.png": png(5)})
    status, _, err = cli("encode", "s.tar", "-o", "pack", "--pack")
    assert status == 1 and "s.tar/1.png" in err and "escape.png" in err
    captions = {sample["name"]: sample["caption"] for sample in vqtok.TokenDataset("pack")}
    assert captions == {"0.png": "zero", "2.png": "", "3.left.png": "", "4.png": ""}


@pytest.mark.parametrize("length", [700, 1536])
def test_a_cut_tar_is_named(cli, length):
    os.mkdir("shards")
    for name in ("a", "b"):
        write_tar(f"shards/{name}.tar", {"0.png": png(0).ljust(1024), "0.txt": b"caption"})
    os.truncate("shards/a.tar", length)
    status, _, err = cli("encode", "shards", "-o", "pack", "--pack")
    assert status == 1 and "a.tar: not a complete" in err
    assert [sample["name"] for sample in vqtok.TokenDataset("pack")] == ["b.tar/0.png"]


def test_a_pack_carries_a_model_that_is_not_bundled(cli, crops, tiny_run):
    cli.ok("encode", crops, "-o", "pack", "--pack", "-m", tiny_run)
    assert cli.json("decode", "pack", "-o", "out")["models"] == ["tiny"]
    assert cli.json("stats", "pack")["images"] == len(files_in("out")) == 40


def test_multi_worker_loading(crops, f8):
    vqtok.encode_files(crops, "pack", model=f8, pack=True, shard_size=7, metrics=False)
    dataset = vqtok.TokenDataset("pack")
    expected = torch.stack([sample["tokens"] for sample in dataset])
    assert len(pickle.dumps(dataset)) < 4000  # mappings stay behind
    batches = DataLoader(dataset, batch_size=8, num_workers=2)
    assert torch.cat([batch["tokens"] for batch in batches]).equal(expected)


def test_a_rerun_never_drops_samples_unasked_and_repairs_damage(cli):
    for seed in range(3):
        save_photo(f"photos/{seed}.png", seed=seed)
    line = ("encode", "photos", "-o", "pack", "--pack", "--shard-size", 2)
    cli.ok(*line)
    whole = contents("pack")
    for damage in (
        lambda: os.truncate(shards_of("pack")[0], 100),
        lambda: zero_first_tokens("pack", 8),
    ):
        damage()
        assert 0 < cli.json(*line)["encoded"] < 3
        assert contents("pack") == whole
    os.remove("photos/1.png")
    assert "1.png" in cli.refuses(*line)
    cli.ok(*line, "--force")
    assert len(vqtok.TokenDataset("pack")) == 2
    assert "other files" in cli.refuses("encode", "photos/0.png", "-o", "photos", "--pack")


def test_killed_and_rerun_equals_unbroken(cli):
    np.save("images.npy", np.stack([photo(96, 96, seed) for seed in range(150)]))
    line = ("encode", "images.npy", "--pack", "--shard-size", 3, "--no-metrics", "-o")
    with subprocess.Popen(command(*line, "killed")) as job:
        # The last shard may not be in a manifest yet.
        while job.poll() is None and len(list(Path("killed").glob("shard-*"))) < 3:
            time.sleep(0.002)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    assert "unfinished" in cli.refuses("decode", "killed", "-o", "out")
    assert "unfinished" in cli.refuses("stats", "killed")
    with pytest.raises(vqtok.VqtokError, match="unfinished"):
        vqtok.TokenDataset("killed")
    assert cli.json(*line, "killed")["unchanged"] >= 6
    cli.ok(*line, "unbroken")
    assert contents("killed") == contents("unbroken")


def test_two_ranks_equal_one_process(cli, crops):
    line = ("encode", crops, "--pack", "--shard-size", 7, "-o")
    assert "40 images encoded" in torchrun("-m", "vqtok", *line, "two")
    cli.ok(*line, "one")
    assert contents("two") == contents("one")


@pytest.mark.parametrize("damage", [lambda p: p.write_bytes(b"junk"), lambda p: p.unlink()])
def test_a_sample_outlives_its_image_turning_unreadable(cli, damage):
    save_photo("photos/0.png")
    Path("photos/1.png").symlink_to(save_photo("linked.png", seed=1).resolve())
    line = ("encode", "photos", "-o", "pack", "--pack")
    cli.ok(*line)
    whole = samples_of("pack")
    damage(Path("linked.png"))
    for _ in range(2):
        status, _, err = cli(*line)
        assert status == 1 and "error: photos/1.png" in err
        assert samples_of("pack") == whole


def test_a_rerun_on_a_cut_tar_names_the_tar(cli):
    write_tar("s.tar", {"0.png": png(0), "1.png": png(1)})
    cli.ok("encode", "s.tar", "-o", "pack", "--pack")
    os.truncate("s.tar", 700)
    for options in ((), ("--prune",), ("--force",)):
        status, _, err = cli("encode", "s.tar", "-o", "pack", "--pack", *options)
        assert status == 1 and err.startswith("error: s.tar") and len(samples_of("pack")) == 2
