"""Packs as parquet: what `datasets` makes of them, and reading them back."""

import json
import shutil
import sys
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import RELEASED, contents, files_in, meanings, picture_bytes, pictures_at, write_files
from PIL import Image
from torch.utils.data import DataLoader

import vqtok

datasets.disable_progress_bars()


@pytest.fixture
def split_pack(pack):
    """Of pictures that are no whole number of tokens wide."""
    names = [f"train/{kind}/{n}.png" for kind in ("cat", "dog") for n in range(5)]
    names += ["val/dog/0.png", "test-hard/cat/0.png"]
    for seed, name in enumerate(names):
        about = json.dumps({"url": f"u{seed}", "width": 900, "private": "x"})
        write_files("d", {name: picture_bytes(seed, width=13 + seed), name[:-3] + "json": about})
    pack(layout="{split}/{label}/*", fields="all")


def test_datasets_reads_an_exported_pack_with_its_class_names(cli, tmp_path):
    names = ["train/cat/0.png", "train/dog/1.png", "test/dog/2.png"]
    write_files("d", {name: picture_bytes(seed) for seed, name in enumerate(names)})
    write_files("d", {"train/dog/1.txt": "a dog"})
    cli.ok("encode", "d", "-o", "k", "--pack", "--size", "16x24", "--flip")
    assert "6 rows" in cli.ok("export", "k", "-o", "t.parquet")
    table = datasets.Dataset.from_parquet("t.parquet", cache_dir=tmp_path / "cache")
    assert table.features["label"].names == ["cat", "dog"]
    assert table.column_names == [
        "tokens",
        "rows",
        "columns",
        "name",
        "caption",
        "label",
        "view",
        "split",
        "width",
        "height",
    ]
    for number, row in enumerate(table):
        sample = vqtok.TokenDataset("k", view=row["view"])[number // 2]
        assert (
            np.reshape(row["tokens"], (row["rows"], row["columns"])).tolist()
            == sample["tokens"].tolist()
        )
        assert all(row[key] == sample[key] for key in ("name", "caption", "label"))
    assert "--force" in cli.refuses("export", "k", "-o", "t.parquet")
    assert cli.json("export", "k", "-o", "t.parquet", "--split", "test", "--force")["rows"] == 2
    assert ".parquet" in cli.refuses("export", "k", "-o", "t.csv", status=2)


def test_a_folder_is_named_by_split_and_streams_with_several_workers(cli, split_pack, tmp_path):
    result = cli.json("export", "k", "-o", "e/", "--fields", "url,width", "--shard-size", 4)
    assert result["splits"] == {"train": 10, "validation": 1, "test_hard": 1}
    assert files_in("e") == [
        "data/test_hard-00000-of-00001.parquet",
        *(f"data/train-0000{n}-of-00003.parquet" for n in range(3)),
        "data/validation-00000-of-00001.parquet",
        "model.safetensors",
    ]
    streams = datasets.load_dataset(str(tmp_path / "e"), streaming=True, cache_dir=tmp_path / "c")
    assert streams.keys() == result["splits"].keys()
    assert streams["train"].features["label"].names == ["cat", "dog"]
    rows = list(DataLoader(streams["train"], batch_size=None, num_workers=2))
    expected = vqtok.TokenDataset("k", split="train", fields=True)
    assert sorted((r["name"], r["tokens"], r["label"], r["url"]) for r in rows) == sorted(
        (s["name"], s["tokens"].flatten().tolist(), s["label"], s["fields"]["url"])
        for s in expected
    )
    assert (rows[0]["width"], rows[0]["field_width"], "private" in rows[0]) == (13, "900", False)


def test_a_large_split_gets_several_files_and_an_empty_one_none(cli, pack, monkeypatch):
    np.save("a.npy", np.random.default_rng(0).integers(256, size=(1700, 4, 4, 3), dtype="u1"))
    pack("a.npy")
    result = vqtok.export("k", "e")
    assert result.splits == vqtok.info("k")["splits"] and len(result.files) == 3 + 1 + 1
    monkeypatch.setattr("vqtok.jobs.export_packs._FILE_TOKENS", 200)
    assert len(vqtok.export("k", "f", split="train").files) == 8
    pack(write_files("d", pictures_at("a.png")), "one")
    assert len(vqtok.export("one", "g").files) == 1
    empty = next(split for split, count in vqtok.info("one")["splits"].items() if not count)
    for output in ("h/", "h.parquet"):
        assert "is empty" in cli.refuses("export", "one", "-o", output, "--split", empty, status=2)


def test_an_export_decodes_describes_itself_and_names_its_model(cli, split_pack, tiny):
    cli.ok("export", "k", "-o", "e/", "--shard-size", 4)
    cli.ok("export", "k", "-o", "t.parquet")
    cli.ok("decode", "k", "-o", "expected")
    before, figures = vqtok.info("k"), cli.json("stats", "k")
    shutil.rmtree("k")
    cli.ok("decode", "e", "-o", "out")
    assert "-m" in cli.refuses("decode", "t.parquet", "-o", "single")
    cli.ok("decode", "t.parquet", "-o", "single", "-m", "e/data/train-00001-of-00003.parquet")
    assert contents("out") == contents("single") == contents("expected")
    for source in ("e", "t.parquet"):
        facts = cli.json("info", source)
        assert all(
            facts[key] == before[key] for key in ("fingerprint", "images", "classes", "splits")
        )
        assert cli.json("stats", source)["code_counts"] == figures["code_counts"]
    assert cli.json("stats", "e", "--split", "val")["images"] == 1
    assert cli.json("decode", "e", "-o", "val/", "--split", "val")["images"] == 1
    assert "no tokens of the split" in cli.refuses(
        "decode", "e", "-o", "x/", "--split", "x", status=2
    )
    assert vqtok.load("e").fingerprint == tiny.fingerprint


def test_a_missing_or_damaged_file_is_named(cli, split_pack, monkeypatch):
    cli.ok("export", "k", "-o", "e/", "--shard-size", 4)
    Path("e/data/train-00001-of-00003.parquet").unlink()
    Path("e/data/train-00002-of-00003.parquet").write_bytes(b"junk")
    status, _, err = cli("decode", "e/data", "-o", "out")
    assert (status, len(files_in("out"))) == (1, 5)
    assert (
        "00001-of-00003.parquet: is missing" in err and "00002-of-00003.parquet: the file is" in err
    )
    Path("e/data/train-00002-of-00003.parquet").unlink()
    assert vqtok.info("e")["missing_files"] == 2
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "'parquet' extra" in cli.refuses("decode", "e", "-o", "other")


def test_views_and_packs_with_equal_names_come_back_apart(cli):
    for seed, name in enumerate("ab"):
        write_files(name, {"0.png": picture_bytes(seed)})
        cli.ok("encode", name, "-o", f"{name}.k", "--pack", "--size", 16, "--flip", "-m", "f16-v1")
    cli.ok("export", "a.k", "b.k", "-o", "t.parquet")
    cli.ok("decode", "t.parquet", "-o", "out")
    assert files_in("out") == ["0.view0.png", "0.view1.png", "0~2.view0.png", "0~2.view1.png"]
    assert len(set(contents("out").values())) == 4 and vqtok.load("t.parquet").name == "f16-v1"


def test_a_rerun_replaces_only_its_own_files_and_leaves_none_stale(cli, split_pack, pack):
    line = ("export", "k", "-o", "e/")
    cli.ok(*line, "--shard-size", 4)
    assert "--force" in cli.refuses(*line)
    assert cli.json(*line, "--force", "--split", "train")["replaced"] == 3
    assert len(files_in("e/data")) == 3 and vqtok.info("e")["images"] == 12
    assert "other columns" in cli.refuses(*line, "--force", "--split", "train", "--fields", "url")
    assert "stores no field ulr" in cli.refuses(*line, "--force", "--fields", "ulr", status=2)
    assert "of its own" in cli.refuses("export", "k", "-o", "k", "--force")
    pq.write_table(pa.table({"a": [1]}), "e/data/mine.parquet")
    assert "not written by vqtok" in cli.refuses(*line, "--force")
    cli.ok("encode", "d/val", "-o", "tokens/")
    assert "not a pack" in cli.refuses("export", "tokens", "-o", "f/")
    assert len(meanings("k")) == 12


def test_a_failed_export_leaves_the_earlier_one(cli, split_pack):
    def fail(done, total):
        if done == 11:
            raise KeyboardInterrupt

    vqtok.export("k", "e")
    before = contents("e")
    with pytest.raises(KeyboardInterrupt):
        vqtok.export("k", "e", shard_size=2, force=True, on_progress=fail)
    assert contents("e") == before


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("name", "../escaped.png", "leaves the output folder"),
        ("tokens", [99999] * 4, "outside 0..16383"),
        ("tokens", [1], "damaged"),
        ("tokens", None, "damaged"),
        ("width", 10**6, "describes a grid"),
    ],
)
def test_an_edited_export_is_refused_where_it_is_wrong(cli, column, value, cause):
    cli.ok("encode", write_files("d", pictures_at("a.png")), "-o", "k", "--pack")
    cli.ok("export", "k", "-o", "t.parquet")
    table = pq.read_table("t.parquet")
    pq.write_table(
        pa.Table.from_pylist([table.to_pylist()[0] | {column: value}], table.schema), "t.parquet"
    )
    assert cause in cli.refuses("decode", "t.parquet", "-o", "out")
    pq.write_table(table.replace_schema_metadata(), "t.parquet")
    assert "does not record a model" in cli.refuses("decode", "t.parquet", "-o", "out")


def test_an_export_of_the_last_release_decodes(cli):
    cli.ok("decode", RELEASED.with_name("released-0.2") / "export.parquet", "-o", "out")
    assert Image.open("out/cup.png").size == (32, 32)
