"""What paths mean: layouts that are inferred, stated or asked for."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import (
    files_in,
    meanings,
    photo,
    picture_bytes,
    pictures_at,
    tar_bytes,
    tiny_recipe,
    write_files,
    zip_bytes,
)

import vqtok
from vqtok.runtime.progress import Estimate

ABBREVIATIONS = {"": None, "tr": "train", "va": "validation", "te": "test"}


def parquet_bytes(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def write_tree(folders):
    """A picture in each folder. One whose name ends in .tar, .zip or .parquet is packed."""
    packed = {}
    for folder in folders:
        parts = [*folder.split("/"), "0.png"] if folder != "." else ["0.png"]
        ends = [
            n + 1 for n, part in enumerate(parts) if part.endswith((".tar", ".zip", ".parquet"))
        ]
        if not ends:
            write_files("d", pictures_at("/".join(parts)))
            continue
        members = packed.setdefault("/".join(parts[: ends[0]]), {})
        members["/".join(parts[ends[0] :])] = picture_bytes(len(packed))
    for name, members in packed.items():
        if name.endswith(".parquet"):
            data = parquet_bytes(image=[{"bytes": b, "path": n} for n, b in members.items()])
        else:
            data = zip_bytes(members) if name.endswith(".zip") else tar_bytes(members)
        write_files("d", {name: data})


def check(cases, pack, **options):
    """Each case is folder=split:class."""
    expected = {}
    for case in cases.split():
        folder, _, meaning = case.partition("=")
        split, _, label = meaning.partition(":")
        expected[folder] = (ABBREVIATIONS.get(split, split), label or None, "")
    write_tree(expected)
    result = pack(**options)
    assert {
        name.removesuffix("0.png")[:-1] or ".": m for name, m in meanings("k").items()
    } == expected
    return result


@pytest.mark.parametrize(
    "cases",
    [
        "photos",
        "wrap wrap/cat=:cat wrap/dog=:dog",
        "bus=:bus car=:car train=:train",
        "bullet_train=:bullet_train test_tube=:test_tube tram=:tram",
        "cat=:cat cat/more=:cat dog=:dog owl/deep=:owl",
        "train/cat=tr:cat train/dog=tr:dog val/dog=va:dog test=te",
        "train/cat=tr:cat train/dog=tr:dog val/images=va test/unknown=te",
        "train=tr valid=va extra=extra",
        ". pets/train/cat=tr:cat pets/train/dog=tr:dog pets/val/cat=va:cat",
        "train2017.zip/train2017=tr val2017.zip/val2017=va",
        "train.zip/cat=tr:cat train.zip/dog=tr:dog test.zip/cat=te:cat",
        "train_images=tr test_images=te",
        "seg_train/seg_train/sea=tr:sea seg_train/seg_train/ice=tr:ice "
        "seg_test/seg_test/sea=te:sea seg_test/seg_test/ice=te:ice seg_pred/seg_pred=pred",
        "set-train-0000.tar=tr set-train-0001.tar=tr set-val-0000.tar=va",
        "00.tar/cat=:cat 01.tar/cat=:cat 02.tar/dog=:dog",
        "cat=:cat dog=:dog more.tar",
        "data/train-00000-of-00001.parquet=tr data/testmini-00000-of-00001.parquet=testmini",
        "train/data-00000-of-00001.parquet=tr test/data-00000-of-00001.parquet=te",
        "part-00000-of-00001.parquet",
        "dev1=:dev1 dev2=:dev2",
        "test_tube.tar beaker.tar",
        "2026-12/0.tar 2027-01/0.tar",
        "n01.tar n02.tar",
        "data_256/a/abbey data_256/a/airfield data_256/b/bakery/shop",
        "train/n1/images=tr train/n2/images=tr val/images=va",
    ],
)
def test_only_plain_trees_are_inferred(pack, cases):
    result = check(cases, pack)
    assert (pack().unchanged, pack().layout) == (result.images, result.layout)


@pytest.mark.parametrize(
    "folders",
    [
        "cat/train cat/test dog/train",
        "cat dog test",
        "train holdout",
        "train/cat train/dog unlabeled extra",
        "train_set test_data",
        "train/train train/val",
        "a.tar/train b.zip/x/test b.zip/y",
        " ".join([*(f"{n}.tar" for n in range(5)), "2.tar/test"]),
    ],
)
def test_names_that_suggest_splits_in_no_plain_layout_stop_the_job(cli, folders):
    write_tree(folders.split())
    assert "--layout" in cli.refuses("encode", "d", "-o", "k", "--pack", status=2)
    assert "--layout" in cli.refuses("train", "d", status=2)
    assert cli.json("encode", "d", "-o", "k", "--pack", "--layout", "none")["splits"] == {}


@pytest.mark.parametrize(
    ("layout", "cases"),
    [
        (["{label}.tar/*"], "n01.tar=:n01 n02.tar=:n02"),
        (["data_256/*/{label**}/*"], "data_256/a/abbey=:abbey data_256/b/bar/shop=:bar/shop"),
        (
            ["seg_{split}/seg_{split}/{label}/*", "seg_{split}/**"],
            "seg_test/seg_test/sea=te:sea seg_pred/seg_pred=pred",
        ),
        (["{label}/{split}/*"], "cat/train=tr:cat cat/val=va:cat ."),
        (["misc/*", "**/{label}/*"], "misc a/b/cat=:cat"),
    ],
)
def test_a_stated_layout_is_followed_and_kept(pack, layout, cases):
    check(cases, pack, layout=layout)
    assert check(cases, pack).layout == layout


def test_a_layout_that_matches_nothing_or_means_nothing_is_refused(cli):
    write_tree(["cat", "dog"])
    line = ("encode", "d", "-o", "k", "--pack", "--layout")
    assert "cat/0.png" in cli.refuses(*line, "{split}/{label}/*", status=2)
    assert "{class}" in cli.refuses(*line, "{class}/*", status=2)
    assert "-o tokens/" in cli.refuses("encode", "d/cat/0.png", "--layout", "*", status=2)


def test_numbered_training_folders_mean_the_same_however_many_there_are(pack):
    for count in (12, 13):
        check(" ".join(f"train_{n:02}=tr" for n in range(count)), pack, output="k")


def test_a_new_folder_changes_no_stored_label_and_a_new_split_is_asked_about(pack):
    check("cat=:cat dog=:dog", pack)
    check("cat=:cat dog=:dog misc/a/b", pack)
    write_tree(["test"])
    with pytest.raises(vqtok.UsageError, match="layout="):
        pack()


def test_inputs_that_are_each_a_data_set_share_their_classes(pack):
    write_tree(["jan/cat", "jan/dog", "feb/dog"])
    assert pack(["d/jan", "d/feb"]).classes == ["cat", "dog"]
    assert meanings("k")["feb/dog/0.png"] == (None, "dog", "")


def test_a_lone_containers_name_can_give_its_split_or_its_class(pack):
    write_tree(["val.zip/cat", "val.zip/dog", "n01.tar"])
    assert pack("d/val.zip").splits == {"validation": 2}
    assert pack("d/n01.tar", "k2", layout="{label}.tar/*").classes == ["n01"]


def test_the_summary_shows_the_layout_and_what_lacks_labels(cli):
    write_tree(["train/cat", "train/dog", "val/images"])
    write_files("d", {"val/val_annotations.txt": "0.png\tcat"})
    summary = cli.ok("encode", "d", "-o", "k", "--pack")
    assert "{split}/{label}/*" in summary and "no labels in validation" in summary
    assert "val_annotations.txt; if it holds annotations, pass --table" in summary
    assert "--layout" in cli.ok("encode", "d/val", "-o", "t")


def test_a_dry_run_says_what_the_job_would_and_writes_nothing(cli):
    write_tree(["train/cat", "train/dog", "val.zip/dog"])
    write_files("d", {"train/cat/0.txt": "a [red]cat", "train/cat/0.json": "{}", "a.7z": ""})
    before, line = files_in("."), ("encode", "d", "-o", "k", "--pack")
    status, out, err = cli(*line, "--dry-run")
    assert (status, files_in(".")) == (1, before) and "a.7z" in err
    assert 'train/cat/0.png: split train, label cat, "a [red]cat"' in out
    dry = vqtok.encode_files("d", dry_run=True)
    real = vqtok.encode_files("d", "k", pack=True)
    keys = ("images", "failed", "classes", "splits", "layout", "stored", "left_out", "passed_over")
    assert [getattr(dry, key) for key in keys] == [getattr(real, key) for key in keys]


def test_limit_and_min_size(cli, pack):
    write_files(
        "d", {f"{side}.png": picture_bytes(0, width=side, height=40) for side in (8, 20, 30)}
    )
    assert pack(limit=1).images == 1
    assert pack(output="large", min_size=20).passed_over == {"picture under the minimum size": 1}
    assert pack(output="large").images == pack(output="x", min_size=20, dry_run=True).images == 2
    assert cli.json("stats", "d", "--min-size", 25, "--limit", 2)["images"] == 1
    assert "--min-size" in cli.refuses("encode", "d", "-o", "t", "--min-size", 99)


@pytest.mark.parametrize("line", [("encode", "d", "-o", "t"), ("stats", "d")])
def test_max_failures_forgives_pictures_but_no_archive(cli, line):
    write_files("d", pictures_at("a.png") | {"b.png": "junk", "c.png": "junk"})
    assert cli(*line, "--max-failures", 1).status == 1
    status, _, err = cli(*line, "--max-failures", 2)
    assert status == 0 and "b.png" in err and "c.png" in err
    write_files("d", {"e.tar": "junk"})
    assert cli(*line, "--max-failures", 9).status == 1


def test_a_total_is_true_or_marked_as_an_estimate(pack):
    write_files(
        "d", {f"{n}.tar": tar_bytes(pictures_at("0.png", "1.png", "2.png")) for n in range(3)}
    )
    totals = []
    pack(on_progress=lambda done, total: totals.append(total))
    assert all(total == 9 or isinstance(total, Estimate) for total in totals)
    assert type(totals[-1]) is int


def test_train_learns_from_the_training_split_and_validates_on_its_own(cli):
    counts = {"train": 4, "val": 2, "test": 3}
    write_files("d", pictures_at(*(f"{s}/{n}.png" for s in counts for n in range(counts[s]))))
    recipe = tiny_recipe(steps=1, validation_images=32)
    result = vqtok.train("d", "run", recipe)
    assert (result.images, result.validation["images"], result.validation_split) == (4, 2, True)
    assert result.passed_over == {"picture of the split test": 3}
    write_files("d", {"folds.csv": "file,fold\ntrain/0.png,test\n"})
    assert vqtok.train("d", "stated", recipe, tables="d/folds.csv", split_field="fold").images == 3
    assert cli.json("train", "d", "-o", "stated", "--resume", "--steps", 2)["images"] == 3
    assert "no training split" in cli.refuses("train", "d/val", "d/test", "-o", "none")


def test_stats_takes_one_split_of_images_tokens_or_a_pack(cli):
    write_tree(["train/a", "train/b", "val/a"])
    cli.ok("encode", "d", "-o", "t")
    cli.ok("encode", "d", "-o", "k", "--pack")
    for source in ("d", "t", "k"):
        assert cli.json("stats", source, "--split", "val")["images"] == 1
        assert cli("stats", source, "--split", "test").status
    assert "no splits" in cli.refuses("stats", "d/train", "--split", "train", status=2)


def test_label_arrays_beside_a_stack_are_no_pictures(pack):
    write_files("d", {"x": ""})
    for split, count in (("train", 3), ("test", 2)):
        np.save(f"d/x_{split}.npy", np.stack([photo(8, 8, n) for n in range(count)]))
        np.save(f"d/y_{split}.npy", np.arange(count, dtype=np.uint8)[:, None])
    assert pack().splits == {"test": 2, "train": 3}


def test_an_array_with_one_channel_is_an_image_to_every_command(cli):
    np.save("a.npy", photo(32, 24)[..., :1])
    assert cli.json("stats", "a.npy")["subject"] == "images"
    status, _, err = cli("decode", "a.npy", "-m", "f8-v2", "-o", "out/")
    assert status == 1 and "looks like an image" in err


def test_info_describes_what_is_stored(cli, tiny_run):
    write_tree(["train/cat", "train/dog", "val/dog"])
    for output, options in (("k", ["--pack"]), ("t", [])):
        cli.ok("encode", "d", "-o", output, "--size", 16, *options)
        facts = cli.json("info", output)
        assert (facts["images"], facts["classes"], facts["model"]) == (3, ["cat", "dog"], "f8-v2")
        assert facts["splits"] == {"train": 2, "validation": 1}
        assert "{split}/{label}/*" in cli.ok("info", output)
    file = cli.json("info", "t/val/dog/0.npy")
    assert (file["shape"], file["label"], file["split"]) == ([2, 2], "dog", "validation")
    np.save("bare.npy", np.arange(6).reshape(2, 3))
    assert cli.json("info", "bare.npy")["highest"] == 5
    assert [cli.json("info", model)["stride"] for model in ("f16", tiny_run)] == [16, 4]
    for data in ("d", "d/val/dog/0.png"):
        assert "--dry-run" in cli.refuses("info", data)
