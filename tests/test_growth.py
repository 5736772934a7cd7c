"""Outputs that are brought up to date, and packs that grow."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from conftest import (
    contents,
    files_in,
    meanings,
    numbered,
    picture_bytes,
    pictures_at,
    samples_of,
    shards_of,
    tar_bytes,
    write_files,
)

import vqtok


def test_a_rerun_reads_only_what_may_have_changed(pack, reads):
    tars = {f"{n}.tar": tar_bytes(numbered(3, 3 * n) | {"bad.png": b"junk"}) for n in range(3)}
    write_files("d", tars)
    first = pack(workers=0)
    reads.clear()
    again = pack(workers=0)
    assert (reads, again.unchanged, again.failed, again.tokens) == (
        [],
        9,
        first.failed,
        first.tokens,
    )
    assert pack(dry_run=True).units_to_read == 0
    assert os.getcwd() not in str(contents(pack(os.path.abspath("d"), "k2").output))
    write_files("d", {"1.tar": tars["1.tar"]})
    reads.clear()
    assert (pack(workers=0).encoded, {name[:5] for name in reads}) == (0, {"1.tar"})
    # Neither its size nor its time of modification says that this one has changed.
    stat = os.stat("d/2.tar")
    write_files(
        "d",
        {"2.tar": tar_bytes(numbered(3, 6) | {"006.png": picture_bytes(1), "bad.png": b"junk"})},
    )
    os.utime("d/2.tar", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert pack().replaced == 1


def test_one_new_picture_changes_one_shard_and_old_ones_stay_until_pruned(pack):
    write_files("d", numbered(60))
    pack(shard_size=5)
    dataset, before = vqtok.TokenDataset("k"), set(shards_of("k"))
    write_files("d", pictures_at("0.png"))
    result = pack()
    (replaced,) = before - set(shards_of("k"))
    assert (result.encoded, result.prunable_bytes) == (1, replaced.stat().st_size)
    assert [sample["name"] for sample in dataset] == list(numbered(60))
    os.remove("d/007.png")
    result = pack(prune=True, append=True)
    assert (result.orphaned, len(samples_of("k"))) == (1, 61) and not replaced.exists()
    result = pack(prune=True)
    assert (result.encoded, result.dropped, len(samples_of("k"))) == (0, 1, 60)
    assert set(Path("k").glob("shard-*")) == set(shards_of("k")) and result.freed_bytes


def test_new_inputs_change_no_name_split_or_label(pack):
    write_files("jan", numbered(40, 0, "cat/") | numbered(2, 0, "dog/"))
    pack("jan")
    before = samples_of("k")
    assert len({split for *_, split in before.values()}) > 1
    write_files("feb", {"bird/0.png": picture_bytes(1), "dog/000.png": picture_bytes(2)})
    assert pack(["jan", "feb"]).classes == ["cat", "dog", "bird"]
    shutil.rmtree("jan")
    write_files(
        "x/feb",
        {
            "test/ant/0.png": picture_bytes(3),
            "train/ant/1.png": picture_bytes(4),
            "train/dog/2.png": picture_bytes(5),
        },
    )
    result = pack("x/feb", append=True)
    assert (result.encoded, result.orphaned, result.classes) == (
        3,
        44,
        ["cat", "dog", "bird", "ant"],
    )
    after = samples_of("k")
    assert {name: after.pop(name) for name in before} == before
    assert after["x/feb/test/ant/0.png"][2:] == (3, "test") and after["feb/bird/0.png"][2] == 2
    assert pack("x/feb", append=True).encoded == 0 and len(samples_of("k")) == 47


def test_a_second_folder_gives_stored_pictures_no_class_until_a_layout_does(pack):
    write_files("d", pictures_at("a.png", "cat/0.png"))
    pack()
    write_files("d", pictures_at("dog/0.png"))
    assert (pack().labelled, pack(layout="{label}/*").labelled) == (0, 2)


def test_next_months_shards_may_have_the_same_names(pack):
    for seed, month in enumerate(("jan", "feb")):
        write_files(
            month, {f"{n}.tar": tar_bytes({"0.png": picture_bytes(2 * seed + n)}) for n in (0, 1)}
        )
        pack(f"{month}/{{0..1}}.tar", append=True)
    assert list(samples_of("k")) == [f"{m}{n}.tar/0.png" for m in ("", "feb/") for n in (0, 1)]
    assert pack(["jan/*.tar", "feb/*.tar"]).unchanged == 4


def test_each_input_keeps_its_own_table(pack):
    for seed, month in enumerate(("jan", "feb", "mar")):
        write_files(month, {"1.png": picture_bytes(seed), "t.csv": f"file,text\n1.png,{month}\n"})
        pack(month, append=True, tables=None if month == "mar" else f"{month}/t.csv")
    write_files("jan", {"t.csv": "file,text\n1.png,new\n"})
    assert pack(["jan", "feb", "mar"]).updated == 1
    assert [caption for _, _, caption in meanings("k").values()] == ["new", "feb", ""]


def test_a_moved_data_set_or_picture_is_not_encoded_again(pack):
    write_files("d", numbered(30))
    pack()
    before = samples_of("k")
    shutil.move("d", "moved")
    assert pack("moved", append=True).encoded == 0 and samples_of("k") == before
    os.renames("moved/005.png", "moved/sub/005.png")
    result = pack("moved")
    assert (result.encoded, result.renamed) == (0, 1)
    assert samples_of("k")["sub/005.png"] == before["005.png"]


def test_copies_of_a_picture_share_their_split(pack):
    write_files("d", {f"{name}{n}.png": picture_bytes(n) for name in "ab" for n in range(40)})
    pack()
    splits = {name: split for name, (*_, split) in samples_of("k").items()}
    assert all(splits[f"a{n}.png"] == splits[f"b{n}.png"] for n in range(40))
    assert len(set(splits.values())) > 1


def test_several_packs_match_their_classes_by_name(pack, cli):
    write_files(".", pictures_at("a/cat/0.png", "a/dog/1.png", "b/bird/2.png", "b/cat/3.png"))
    for name in "ab":
        pack(name, f"{name}.pack")
    dataset = vqtok.TokenDataset(["a.pack", "b.pack"])
    assert (dataset.classes, [s["label"] for s in dataset]) == (
        ["cat", "dog", "bird"],
        [0, 1, 2, 0],
    )
    assert sorted(next(iter(vqtok.BucketSampler(dataset, 4)))) == [0, 1, 2, 3]
    assert cli.json("stats", "a.pack", "b.pack")["images"] == 4
    cli.ok("export", "a.pack", "b.pack", "-o", "t.parquet")
    assert pq.read_table("t.parquet")["label"].to_pylist() == [0, 1, 2, 0]
    cli.ok("encode", "a", "-o", "other.pack", "--pack")
    assert "f8-v2" in cli.refuses("export", "a.pack", "other.pack", "-o", "u.parquet")
    write_files("c", pictures_at("0.png") | {"0.cls": "1"})
    pack("c", "c.pack")
    with pytest.raises(vqtok.VqtokError, match="without names"):
        vqtok.TokenDataset("[ac]*.pack")


def test_a_sample_costs_little_beside_its_tokens_name_and_texts(pack):
    write_files("d", numbered(100, 0, "validation/n01440764/") | pictures_at("validation/b/0.png"))
    result = pack()
    size = sum(path.stat().st_size for path in Path("k").iterdir() if "model" not in path.name)
    assert size - 2 * result.tokens - sum(map(len, samples_of("k"))) < 200 * result.images


def test_moved_pictures_and_new_ones_under_their_names_each_have_their_own_tokens(tiny):
    write_files("p", numbered(3))
    vqtok.encode_files("p", "t", model=tiny)
    for name in numbered(3):
        os.renames(f"p/{name}", f"p/old/{name}")
    write_files("p", {name: picture_bytes(n) for n, name in enumerate(numbered(3))})
    vqtok.encode_files("p", "t", model=tiny)
    for name in files_in("p"):
        assert np.array_equal(np.load(f"t/{name[:-4]}.npy"), tiny.encode(f"p/{name}").grid)
