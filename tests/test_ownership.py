"""One owner for an output: no job loses what was stored, or what the user had."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    captions,
    command,
    contents,
    files_in,
    photo,
    picture_bytes,
    pictures_at,
    samples_of,
    save_photo,
    tar_bytes,
    tiny_recipe,
    torchrun,
    write_files,
)

import vqtok
from vqtok.storage import atomic
from vqtok.storage.lock import owning

LAYOUTS = [(), ("--bare",), ("--pack",)]


def pictures(folder, count, first=0):
    return write_files(folder, {f"{n:03}.png": picture_bytes(first + n) for n in range(count)})


@pytest.mark.parametrize("layout", [(), ("--pack",)])
def test_a_failed_job_removes_no_folder_of_the_users(cli, layout):
    write_files(".", {"bad.png": "junk", "keep/.notes": "mine"})
    assert cli("encode", "bad.png", "-o", "new/../keep/", *layout).status == 1
    assert files_in(".") == ["bad.png", "keep/.notes"] and not Path("new").exists()


def test_a_stopped_job_keeps_its_output_and_a_killed_one_leaves_no_lock(cli):
    np.save("p.npy", np.stack([photo(96, 96, seed) for seed in range(400)]))
    line = ("encode", "p.npy", "-o", "o", "--no-metrics")
    with subprocess.Popen(command(*line)) as first:
        while first.poll() is None and not Path("o/.vqtok.json").exists():
            time.sleep(0.002)
        first.send_signal(signal.SIGSTOP)
        os.waitpid(first.pid, os.WUNTRACED)
        try:
            assert "in use" in cli.refuses(*line)
        finally:
            first.kill()
    assert cli.json(*line)["images"] == 400


@pytest.mark.parametrize(
    "line",
    [
        ("encode", "p", "-o", "o"),
        ("encode", "p", "-o", "o", "--pack"),
        ("decode", "t", "-o", "o"),
        ("stats", "p", "--save", "o"),
        ("train", "p", "-o", "o", "--steps", 1),
    ],
)
def test_every_job_is_refused_an_output_that_is_in_use(cli, line):
    cli.ok("encode", pictures("p", 2), "-o", "t")
    with owning(Path("o")):
        assert "in use" in cli.refuses(*line)


def test_of_two_writers_of_one_new_file_the_second_is_refused():
    with (
        pytest.raises(vqtok.VqtokError, match="already exists"),
        atomic.atomic_write(Path("a"), replace=False) as file,
    ):
        file.write(b"second")
        atomic.write_bytes(Path("a"), b"first", replace=False)
    assert contents(".") == {"a": b"first"}


@pytest.mark.skipif(os.name != "posix", reason="only there can a folder be synced")
def test_a_durable_write_syncs_its_folder(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    atomic.write_bytes(Path("d/a"), b"1", durable=True)
    assert synced == [os.stat("d/a").st_ino, os.stat("d").st_ino]


@pytest.mark.parametrize("as_arrays", [False, True])
def test_another_data_set_with_the_same_names_needs_force(cli, as_arrays):
    cats, dogs = pictures("cats", 3), pictures("dogs", 3, first=10)
    if as_arrays:
        cats, dogs = "train.npy", "val.npy"
        for path, first in ((cats, 0), (dogs, 10)):
            np.save(path, np.stack([photo(16, 16, first + n) for n in range(3)]))
    cli.ok("encode", cats, "-o", "k", "--pack", "--shard-size", 2)
    assert "--force" in cli.refuses("encode", dogs, "-o", "k", "--pack")
    assert "3 replaced" in cli.ok("encode", dogs, "-o", "k", "--pack", "--force")


def test_another_data_set_with_other_names_is_refused_before_any_work(cli, monkeypatch):
    cli.ok("encode", pictures("cats", 3), "-o", "k", "--pack")
    monkeypatch.delattr("vqtok.jobs.encode.network.BatchEncoder")
    assert "would lose" in cli.refuses(
        "encode", save_photo("dogs/rex.png").parent, "-o", "k", "--pack"
    )


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_source_that_is_moved_away_mid_job_costs_no_sample(tiny, nested, force):
    names = [f"{n // 300 if nested else ''}/{n:03}.png".lstrip("/") for n in range(900)]
    data = [picture_bytes(seed, width=64, height=64) for seed in range(2)]
    write_files("p", dict.fromkeys(names, data[0]))
    options = {"model": tiny, "pack": True, "shard_size": 100, "metrics": False}
    vqtok.encode_files("p", "k", **options)
    write_files("p", dict.fromkeys(names[:150], data[1]))

    def move(done, total):
        if done == 10:
            shutil.move("p", "away")

    tiny.batch_pixels = 64 * 64
    try:
        assert vqtok.encode_files(
            "p", "k", **options, force=force, workers=0, on_progress=move
        ).failed
    finally:
        tiny.batch_pixels = None
    assert sorted(captions("k")) == sorted(names)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_a_rerun_replaces_or_updates_is_in_its_summary(cli, layout):
    line = ("encode", pictures("p", 3), "-o", "t", *layout)
    cli.ok(*line)
    write_files("p", {"000.png": picture_bytes(9), "001.txt": "new"})
    summary = cli.ok(*line)
    assert (
        "1 replaced" in summary
        and "1 stored sample with a caption, label or field changed" in summary
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_given_another_way_make_no_duplicates(cli, layout):
    for shard in (0, 1):
        members = {f"{n}.png": picture_bytes(2 * shard + n) for n in (0, 1)}
        write_files("s", {f"0{shard}.tar": tar_bytes(members)})
    cli.ok("encode", "s/00.tar", "-o", "tok", *layout)
    result = cli.json("encode", "s/00.tar", "s/01.tar", "-o", "tok", *layout)
    assert (result["encoded"], result["unchanged"], result["renamed"]) == (2, 2, 0)
    assert cli.json("stats", "tok")["images"] == 4
    assert cli.json("encode", "s", "-o", "tok", *layout)["unchanged"] == 4


def test_token_files_whose_image_is_gone_stay_and_are_counted(cli):
    cli.ok("encode", pictures("p", 3), "-o", "t")
    os.remove("p/001.png")
    assert "1 stored sample kept, whose image is not among" in cli.ok("encode", "p", "-o", "t")
    assert "001.npy" in files_in("t")
    assert cli.json("encode", "p", "-o", "t", "--prune")["dropped"] == 1
    assert "001.npy" not in files_in("t")


def test_a_folder_filled_from_two_places_replaces_for_neither(cli):
    cli.ok("encode", save_photo("cats/a.png").parent, "-o", "t")
    cli.ok("encode", save_photo("dogs/b.png", seed=1).parent, "-o", "t")
    save_photo("cats/b.png", seed=2)
    before = contents("t")
    for _ in range(2):
        assert cli("encode", "cats", "-o", "t").status == 1
        assert contents("t") == before


def test_an_output_folder_inside_the_input_hides_no_image(cli):
    pictures("p", 2)
    pictures("p/cats", 3, first=5)
    for done in ("encoded", "unchanged"):
        result = cli.json("encode", "p", "-o", "p/cats")
        assert (result[done], result["passed_over"]) == (5, {})


def test_a_bare_grids_original_is_never_replaced(cli):
    for options in ((), ("--size", 32)):
        cli.ok("encode", save_photo("x.png"), "-o", "a.npy", "--bare", "--force", *options)
        assert "original" in cli.refuses("decode", "a.npy", "-m", "f8-v2", "-o", "x.png", "--force")
    cli.ok("decode", "a.npy", "-m", "f8-v2", "-o", save_photo("y.png", seed=3), "--force")


def test_no_picture_of_a_job_replaces_another_samples_original(cli):
    save_photo("p/a.jpg")
    save_photo("q/b.png", seed=1)
    cli.ok("encode", "p/a.jpg", "q/b.png", "-o", "t")
    write_files("out", {"a.png": Path("q/b.png").read_bytes()})
    assert "original" in cli.refuses("decode", "t", "-o", "out", "--force")


def test_force_does_not_train_over_a_pack_or_a_users_picture(cli, crops, tiny_run):
    cli.ok("encode", crops, "-o", "k", "--pack", "-m", tiny_run)
    assert "is a pack" in cli.refuses("train", crops, "-o", "k", "--force")
    assert "not from a vqtok run" in cli.refuses(
        "train", crops, "-o", save_photo("mine/samples.png").parent, "--force"
    )


def test_a_run_resumes_only_on_the_same_pictures():
    vqtok.train(pictures("cats", 3), "run", tiny_recipe(steps=2))
    with pytest.raises(vqtok.VqtokError, match="other images"):
        vqtok.train(pictures("dogs", 3, first=5), "run", resume=True)
    shutil.move("cats", "moved")
    assert vqtok.train("moved", "run", vqtok.Recipe(steps=3), resume=True).steps == 3


def test_ranks_are_refused_together_and_say_so_once(cli):
    cli.ok("encode", pictures("cats", 4), "-o", "k", "--pack", "--shard-size", 2)
    write_files(shutil.copytree("cats", "dogs"), {"003.png": picture_bytes(9)})
    before = samples_of("k")
    line = ("-m", "vqtok", "encode", "dogs", "-o", "k", "--pack", "--shard-size", 1)
    assert torchrun(*line, status=1).count("error: k: was made from other inputs") == 1
    assert samples_of("k") == before


@pytest.mark.parametrize("first", ["train", "val"])
@pytest.mark.parametrize(
    "later", [["m"], ["m/train", "m/val"], ["m", "--layout", "{split}/{label}/*"]]
)
def test_a_split_that_was_stored_alone_joins_its_siblings(cli, first, later):
    names = [f"{split}/{label}/1.png" for split in ("train", "val") for label in ("cat", "dog")]
    write_files("m", pictures_at(*names))
    cli.ok("encode", f"m/{first}", "-o", "pack", "--pack")
    assert cli.json("encode", *later, "-o", "pack", "--pack")["encoded"] == 2
    assert cli.json("encode", f"m/{first}", "-o", "pack", "--pack", "--append")["updated"] == 0
    for split in ("train", "validation"):
        assert sorted(sample["label"] for sample in vqtok.TokenDataset("pack", split=split)) == [
            0,
            1,
        ]


def test_a_lone_validation_folder_does_not_become_training_data(cli):
    write_files("m", pictures_at("train/1.png", "val/2.png"))
    cli.ok("encode", "m/val", "-o", "pack", "--pack")
    assert "Give m/val again" in cli.refuses(
        "encode", "m/train", "-o", "pack", "--pack", "--append", status=2
    )


def test_the_folder_above_two_inputs_does_not_erase_their_captions(cli):
    write_files("k", pictures_at("a/1.png", "b/2.png"))
    for name, picture in (("a", 1), ("b", 2)):
        Path(f"{name}.csv").write_text(f"file_name,caption\n{picture}.png,{name}\n")
        cli.ok("encode", f"k/{name}", "-o", "pack", "--pack", "--append", "--table", f"{name}.csv")
    before, line = captions("pack"), ("encode", "k", "-o", "pack", "--pack")
    assert "different options" in cli.refuses(*line, status=2)
    cli.ok(*line, "--table", "a.csv", "--table", "b.csv")
    cli.ok(*line)
    assert captions("pack") == before


def test_a_renamed_picture_is_not_lost(cli):
    write_files("r", pictures_at("1.png", "2.png"))
    cli.ok("encode", "r", "-o", "pack", "--pack")
    Path("r/1.png").rename("r/9.png")
    assert cli.json("encode", "r", "-o", "pack", "--pack")["renamed"] == 1
