"""What 0.1.0 and 0.2.0 wrote still opens. The files in released*/ are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import RELEASED, captions, contents, picture_bytes, write_files, zero_first_tokens
from PIL import Image

import vqtok
from vqtok.stats.log import read_log

OUTPUTS = {"folder": (), "bare": ("--bare",), "pack": ("--pack", "--shard-size", 2)}


@pytest.fixture(autouse=True)
def _released():
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    shutil.copytree(RELEASED.with_name("released-0.2"), "0.2")


def splits_and_labels(pack):
    found = {}
    for split in vqtok.info(pack)["splits"]:
        found |= {s["name"]: [split, s["label"]] for s in vqtok.TokenDataset(pack, split=split)}
    return found


@pytest.mark.parametrize("name", ["flat", "classes", "shards", "table"])
def test_a_pack_of_0_2_keeps_its_captions_labels_splits_and_fields(cli, name):
    pack, expected = f"0.2/{name}.pack", json.loads(Path("0.2/splits-and-labels.json").read_text())
    before = {s["name"]: (s["caption"], s["fields"]) for s in vqtok.TokenDataset(pack, fields=True)}
    for _ in range(3):
        assert splits_and_labels(pack) == expected[name]
        for sample in vqtok.TokenDataset(pack, fields=True):
            caption, fields = before[sample["name"]]
            assert sample["caption"] == caption and "{" not in caption
            assert all(sample["fields"][key] == text for key, text in fields.items())
        assert cli.json("encode", f"0.2/{name}", "-o", pack, "--pack")["encoded"] == 0


@pytest.mark.parametrize("options", [("--append",), ()])
@pytest.mark.parametrize("name", ["flat", "classes", "shards", "table", "../photos"])
def test_old_packs_grow_with_the_same_names_splits_and_labels(cli, name, options):
    pack = "pack" if name == "../photos" else f"0.2/{name}.pack"
    before = splits_and_labels(pack)
    write_files("more", {"new.png": picture_bytes(77), "a.jpg": picture_bytes(78)})
    for inputs in (["more"] if options else [f"0.2/{name}", "more"], [f"0.2/{name}", "more"]):
        cli.ok("encode", *inputs, "-o", pack, "--pack", *options)
        after = splits_and_labels(pack)
        assert {name: after.pop(name) for name in before} == before
        assert sorted(after) == ["more/a.jpg", "more/new.png"]
    assert cli.json("encode", *inputs, "-o", pack, "--pack", "--prune")["encoded"] == 0
    assert len(splits_and_labels(pack)) == len(before) + 2


def test_an_option_overrules_what_0_2_guessed(cli):
    cli.ok("encode", "0.2/classes", "-o", "0.2/classes.pack", "--pack", "--layout", "{split}/**")
    assert {label for _, label in splits_and_labels("0.2/classes.pack").values()} == {-1}


def test_a_run_of_0_2_resumes_with_every_split_that_it_began_with(cli):
    np.savez("0.2/classes/later.npz", np.zeros((2, 8, 8, 3), np.uint8))
    for steps in (3, 4):
        result = cli.json("train", "0.2/classes", "-o", "0.2/run", "--resume", "--steps", steps)
        assert (result["steps"], result["images"]) == (steps, 3)


@pytest.mark.parametrize("model", [(), ("-m", "f8")])
@pytest.mark.parametrize("output", OUTPUTS)
def test_old_outputs_decode_and_resume_with_their_own_model(cli, output, model):
    assert cli.json("decode", output, "-o", "out", *model)["models"] == ["f8-v1"]
    for name in ("a.png", "sub/c.png"):
        assert (
            np.abs(np.array(Image.open(f"out/{name}"), int) - Image.open(f"decoded/{name}")).max()
            <= 1
        )
    write_files("photos", {"new.png": picture_bytes()})
    result = cli.json("encode", "photos", "-o", output, *OUTPUTS[output], *model)
    assert (result["model"], result["unchanged"], result["encoded"]) == ("f8-v1", 3, 1)
    write_files("photos", {"b.png": picture_bytes(1)})
    assert cli.json("encode", "photos", "-o", output, *OUTPUTS[output], *model)["replaced"] == 1
    assert cli.json("stats", output, *model)["images"] == 4


@pytest.mark.parametrize("output", OUTPUTS)
def test_the_new_version_is_never_mixed_in(cli, output):
    assert "f8-v1" in cli.refuses("encode", "photos", "-o", output, *OUTPUTS[output], "-m", "f8-v2")
    assert "f8-v1" in cli.refuses("decode", output, "-o", "out", "-m", "f8-v2")


def test_stored_tokens_give_their_model():
    for stored in ("pack", "folder", "bare", "folder/a.npy", "bare/a.npy"):
        assert vqtok.load(stored).name == "f8-v1"
    assert vqtok.load("run.pack").fingerprint == vqtok.load("run").fingerprint


def test_an_old_pack_is_a_data_set_and_its_damage_is_noticed():
    assert captions("pack") == {"a.png": "a cup", "b.png": "", "sub/c.png": ""}
    dataset = vqtok.TokenDataset("pack", fields=True)
    assert (dataset[0]["label"], dataset.classes, dataset.shapes().tolist()) == (
        -1,
        [],
        [[3, 4]] * 3,
    )
    assert sum(len(vqtok.TokenDataset("pack", split=s)) for s in ("train", "val", "test")) == 3
    zero_first_tokens("pack", byte_count=8)
    dataset = vqtok.TokenDataset("pack")
    assert dataset[2]["name"] == "sub/c.png"
    with pytest.raises(vqtok.VqtokError, match="damaged"):
        dataset[0]


def test_an_old_pack_takes_a_changed_image_but_not_another_data_set(cli):
    write_files("dogs", {name: picture_bytes(7) for name in ("a.png", "b.png", "sub/c.png")})
    assert "--force" in cli.refuses("encode", "dogs", "-o", "pack", "--pack")
    write_files("photos", {"b.png": picture_bytes(1)})
    assert cli.json("encode", "photos", "-o", "pack", "--pack")["replaced"] == 1


def test_an_unfinished_old_pack_is_finished(cli):
    index = Path("pack/vqtok-pack.json")
    index.write_text(index.read_text().replace('"finished":true', '"finished":false'))
    max(Path("pack").glob("shard-*")).unlink()
    assert cli.json("encode", "photos", "-o", "pack", "--pack")["unchanged"] == 2
    assert len(captions("pack")) == 3


def test_old_pictures_are_known_as_done(cli):
    before = contents("decoded")
    assert cli.json("decode", "folder", "-o", "decoded")["unchanged"] == 3
    assert contents("decoded") == before


@pytest.mark.parametrize("run", ["run", "adamw"])
def test_an_old_run_resumes_from_where_it_was(cli, run):
    loss = read_log(Path(run, "metrics.jsonl"))[-1]["loss"]
    assert cli.json("train", "photos", "-o", run, "--resume", "--steps", 40)["steps"] == 40
    assert read_log(Path(run, "metrics.jsonl"))[-1]["loss"] < 1.3 * loss


def test_a_run_with_several_models_serves_each_output_its_own(cli):
    old = vqtok.load("run")
    cli.ok("encode", "photos", "-o", "tokens", "-m", "run")
    np.save("grid.npy", np.zeros((2, 2), int))
    cli.ok("train", "photos", "-o", "run", "--resume", "--steps", 35)
    assert vqtok.load("run").fingerprint != old.fingerprint
    assert cli.json("encode", "photos", "-o", "tokens", "-m", "run")["unchanged"] == 3
    assert cli.json("encode", "photos", "-o", "run.pack", "--pack", "-m", "run")["unchanged"] == 3
    assert cli.json("decode", "tokens", "-o", "out", "-m", "run")["decoded"] == 3
    assert "several versions" in cli.refuses("decode", "grid.npy", "-m", "run", status=2)
    cli.ok("decode", "grid.npy", "-m", "run.pack")
