"""Parquet and Arrow files, and metadata tables."""

import json
import shutil
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import captions, picture_bytes, tiny_recipe, torchrun, write_files

import vqtok

CLASSES = ["Zebra", "cat", "dog"]  # as ImageFolder sorts them
SAMPLES = [(f"{n}.png", picture_bytes(n), f"café, no. {n}", n % 3) for n in range(6)]


def labels(pack, **options):
    return {sample["name"]: sample["label"] for sample in vqtok.TokenDataset(pack, **options)}


def write_hub_parquet(path, images, names=CLASSES):
    features = {"image": datasets.Image(), "text": datasets.Value("string")}
    features["label"] = datasets.ClassLabel(names=names)
    columns = {"image": images, "text": [s[2] for s in SAMPLES], "label": [s[3] for s in SAMPLES]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(path)


@pytest.fixture
def forms():
    """The same data set, as people have it."""
    for name, data, caption, label in SAMPLES:
        stem = f"{CLASSES[label]}/{name[:-4]}"
        write_files("folder", {f"{stem}.png": data, f"{stem}.txt": caption})
        for table in ("jsonl", "csv", "parquet"):
            write_files(table, {f"images/{name}": data})
    rows = [{"file_name": f"images/{n}", "text": c, "label": CLASSES[k]} for n, _, c, k in SAMPLES]
    table = datasets.Dataset.from_list(rows)
    table.to_json("jsonl/metadata.jsonl")
    table.to_csv("csv/metadata.csv")
    table.to_parquet("parquet/metadata.parquet")
    write_hub_parquet("bytes.parquet", [{"bytes": s[1], "path": s[0]} for s in SAMPLES])
    paths = [{"bytes": None, "path": f"images/{name}"} for name, *_ in SAMPLES]
    shutil.copytree("csv/images", "paths/images")
    embedded = pq.read_table("bytes.parquet")
    by_path = embedded.set_column(0, embedded.field(0), pa.array(paths, embedded.field(0).type))
    pq.write_table(by_path, "paths/data.parquet")
    archives = [shutil.make_archive("a", kind, ".", "folder") for kind in ("tar", "gztar", "zip")]
    archives += [shutil.make_archive("b", kind, "csv") for kind in ("zip", "xztar")]
    return ["folder", "jsonl", "csv", "parquet", "bytes.parquet", "paths", *archives]


def test_every_form_gives_the_same_tokens_captions_and_labels(forms, f8):
    expected = [(f8.encode(data).grid.tolist(), text, label) for _, data, text, label in SAMPLES]
    for number, form in enumerate(forms):
        result = vqtok.encode_files(form, f"k{number}", model=f8, pack=True, metrics=False)
        dataset = vqtok.TokenDataset(f"k{number}")
        found = [(s["tokens"].tolist(), s["caption"], s["label"]) for s in dataset]
        assert sorted(found, key=lambda s: s[1]) == expected, form
        assert (dataset.classes, result.failed, result.captioned) == (CLASSES, [], 6), form
        assert vqtok.encode_files(form, f"k{number}", model=f8, pack=True).unchanged == 6


def test_stats_and_train_read_every_form(forms, tiny_run, monkeypatch):
    monkeypatch.setattr("vqtok.training.inventory._RESIDENT_BYTES", 1000)
    for form in forms:
        assert vqtok.measure(form, models=tiny_run).figures()["images"] == 6
        result = vqtok.train(form, "run", tiny_recipe(steps=1), force=True)
        assert (result.images, result.skipped) == (5, [])
        assert not list(Path("run").glob(".*"))


def test_two_ranks_share_parquet_for_stats_as_one_process_does(cli, tiny_run):
    write_hub_parquet("a.parquet", [{"bytes": s[1], "path": None} for s in SAMPLES])
    line = ("stats", "a.parquet", "-m", tiny_run)
    shared = json.loads(torchrun("-m", "vqtok", *line, "--json", "--csv", "two.csv"))
    alone = cli.json(*line, "--csv", "one.csv")
    assert shared["code_counts"] == alone["code_counts"]
    assert shared["psnr"] == pytest.approx(alone["psnr"], abs=0.01)
    names = [
        [row.split(",")[1] for row in Path(f).read_text().split()] for f in ("one.csv", "two.csv")
    ]
    assert names[0] == names[1]


def test_declared_classes_keep_their_order_and_repeated_paths_stay_apart(cli):
    names = ["tench", "goldfish", "shark", "unused"]
    images = [{"bytes": data, "path": "/home/alice/x.png"} for _, data, *_ in SAMPLES]
    Path("d").mkdir()
    write_hub_parquet("d/validation-00000-of-00001.parquet", images, names)
    cli.ok("encode", "d", "-o", "k", "--pack")
    dataset = vqtok.TokenDataset("k", split="val")
    assert (dataset.classes, [sample["label"] for sample in dataset]) == (names, [0, 1, 2] * 2)
    assert len(labels("k")) == 6 and not any("alice" in name for name in labels("k"))
    assert cli.json("encode", "d", "-o", "t")["encoded"] == 6


def test_img2datasets_parquet_and_the_tables_beside_its_tars(cli, monkeypatch):
    table = {"key": ["000", "001"], "caption": ["a cup", "gone"], "status": ["success", "failed"]}
    pq.write_table(pa.table(table | {"jpg": [picture_bytes(0, "JPEG"), None]}), "a.parquet")
    result = cli.json("encode", "a.parquet", "-o", "k", "--pack")
    assert (captions("k"), result["passed_over"]) == (
        {"000": "a cup"},
        {"row without a picture": 1},
    )
    shutil.make_archive("shards/00000", "tar", write_files("x", {"000.png": picture_bytes()}))
    pq.write_table(pa.table(table), "shards/00000.parquet")
    write_files("shards", {"00000_stats.json": "{}"})
    assert cli.json("encode", "shards", "-o", "t")["passed_over"] == {".json": 1, ".parquet": 1}
    status, _, err = cli("encode", "shards/00000.parquet", "-o", "u")
    assert status == 1 and "no column of pictures" in err
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert cli.json("encode", "shards", "-o", "t")["unchanged"] == 1
    assert "'parquet' extra" in cli("encode", "a.parquet", "-o", "u").err


def test_ambiguous_columns_are_asked_about(cli):
    data = [picture_bytes(0)], [picture_bytes(1)]
    table = {"left": data[0], "right": data[1], "text": ["a"], "caption": [["b", "c"]]}
    pq.write_table(pa.table(table | {"fine_label": [5], "coarse_label": [2]}), "a.parquet")
    line = ["encode", "a.parquet", "-o", "k", "--pack"]
    for option, column in (("image", "right"), ("caption", "caption")):
        assert f"--{option}-field" in cli.refuses(*line, status=2)
        assert "has no" in cli.refuses(*line, f"--{option}-field", "nope", status=2)
        line += [f"--{option}-field", column]
    assert cli.json(*line)["left_out"] == ["coarse_label", "fine_label", "left", "text"]
    cli.ok(*line, "--label-field", "Fine Label", "--fields", "text")
    (sample,) = vqtok.TokenDataset("k", fields=True)
    assert (sample["caption"], sample["label"], sample["fields"]["text"]) == ("b", 5, "a")


def test_a_cut_parquet_file_is_named(cli):
    write_hub_parquet("a.parquet", [{"bytes": s[1], "path": None} for s in SAMPLES])
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes()[:-50])
    status, _, err = cli("encode", "a.parquet", "-o", "k", "--pack")
    assert status == 1 and "a.parquet: not a complete" in err


@pytest.mark.parametrize(
    "text",
    [
        'file_name,text\na.png,"a, b"\nsub/é.png,two\n',
        "\ufefffile_name;text\r\na.png;a, b\r\n;\r\nsub\\é.png;two\r\n",
        "sep=;\nfile_name;text;;\n./a.png;a, b;;\nsub/e\u0301.png;two;;",
        'My pictures,\n\n"File Name", "Caption"\n"a.png", "a, b"\nsub/é.png , two \n',
        "text\tfilename\ra, b\ta.png\rtwo\tsub/é.png\r",
    ],
)
def test_a_csv_as_spreadsheets_save_it(cli, text):
    write_files("d", {"a.png": picture_bytes(), "sub/é.png": picture_bytes(), "metadata.csv": text})
    cli.ok("encode", "d", "-o", "k", "--pack")
    assert captions("k") == {"a.png": "a, b", "sub/é.png": "two"}


@pytest.mark.parametrize(
    ("table", "data", "cause"),
    [
        ("csv", b"file_name,text\na.png,a, b\n", "line 2"),
        ("csv", b'file_name,text\na.png,"open\nb.png,x\n', "quotes"),
        ("csv", "file_name,text\na.png,café\n".encode("cp1252"), "UTF-8"),
        ("csv", "file_name,text\na.png,x\n".encode("utf-16"), "UTF-8"),
        ("jsonl", b'{"file_name": "a.png"}\n{"file_name": \n', "line 2"),
        ("jsonl", b'[{"file_name": "a.png"}]', "one whole object"),
    ],
)
def test_a_damaged_table_ends_the_job_with_its_cause(cli, table, data, cause):
    write_files("d", {"a.png": picture_bytes(), f"metadata.{table}": data})
    message = cli.refuses("encode", "d", "-o", "k", "--pack")
    assert f"metadata.{table}" in message and cause in message


def test_rows_without_pictures_and_pictures_without_rows_are_counted(cli):
    rows = "".join(f'{{"file_name": "{name}.png", "text": "{name}"}}\n' for name in "aacd")
    write_files("d", {"a.png": picture_bytes(), "b.png": picture_bytes(), "metadata.jsonl": rows})
    result = cli.json("encode", "d", "-o", "k", "--pack")
    assert (result["captioned"], result["without_row"]) == (1, 1)
    assert result["passed_over"] == {"row without a picture": 2}


def test_a_new_class_comes_last_and_an_unreadable_one_keeps_its_number(cli):
    write_files("d", {"b/0.png": "junk", "c/0.png": picture_bytes()})
    cli("encode", "d", "-o", "k", "--pack")
    assert labels("k") == {"c/0.png": 1}
    write_files("d", {"a/0.png": picture_bytes(1)})
    cli("encode", "d", "-o", "k", "--pack")
    assert labels("k") == {"a/0.png": 2, "c/0.png": 1}


def test_split_folders_are_splits_whether_given_whole_or_one_by_one(cli):
    names = ["train/cat/0.png", "train/dog/1.png", "valid/dog/2.png"]
    write_files("d", {name: picture_bytes(seed) for seed, name in enumerate(names)})
    for pack, inputs in (("whole", ["d"]), ("parts", ["d/train", "d/valid"])):
        cli.ok("encode", *inputs, "-o", pack, "--pack")
        assert labels(pack, split="train") == {names[0]: 0, names[1]: 1}
        assert labels(pack, split="validation") == {names[2]: 1}
        with pytest.raises(vqtok.UsageError, match="only train, validation"):
            vqtok.TokenDataset(pack, split="test")


def test_labels_as_spreadsheets_write_them(cli):
    cells = {"1": 1, "2.0": 2, "3E+00": 3, " 4 ": 4, "-1": -1, "": -1, "NaN": -1, "#N/A": -1}
    write_files("d", {f"{n}.png": picture_bytes() for n in range(len(cells))})
    rows = [f"{n}.png,{cell}" for n, cell in enumerate(cells)]
    write_files("d", {"metadata.csv": "\n".join(["file_name,label", *rows])})
    cli.ok("encode", "d", "-o", "k", "--pack")
    assert list(labels("k").values()) == list(cells.values())


def test_files_given_one_by_one_take_classes_only_from_folders_that_differ(cli):
    names = ["train/cat/0.png", "train/cat/1.png", "train/dog/3.png", "val/dog/2.png"]
    paths = [f"{write_files('alice', dict.fromkeys(names, picture_bytes()))}/{n}" for n in names]
    cli.ok("encode", *paths, "-o", "k", "--pack")
    assert labels("k", split="val") == {"2.png": 1}
    cli.ok("encode", *paths[:2], "-o", "t")
    assert vqtok.load_tokens("t/0.npy").info.label is None


def test_folders_without_pictures_change_no_label(cli):
    write_files("d", {f"set/{name}/a.png": picture_bytes() for name in ("cat", "cat/more", "dog")})
    write_files("d", {"annotations/a.xml": "", "set/empty/notes.md": ""})
    for output in ("d/t", "d/k", "d/t"):
        assert "classes: cat, dog" in cli.ok(
            "encode", "d", "-o", output, *["--pack"] * (output == "d/k")
        )
    assert cli.json("encode", "d/set/cat", "d/set/dog", "-o", "k", "--pack")["classes"] == [
        "cat",
        "dog",
    ]


def test_a_split_of_another_name_stays_out_of_train(cli):
    table = {"png": [picture_bytes()] * 4, "split": ["train", "holdout", "restval", None]}
    pq.write_table(pa.table(table | {"text": [float("nan")] * 4}), "a.parquet")
    assert cli.json("encode", "a.parquet", "-o", "k", "--pack")["captioned"] == 0
    assert list(labels("k", split="train")) == ["000000", "000003"]
    assert list(labels("k", split="holdout")) == ["000001"]


def test_named_files_keep_their_tables_captions_and_a_column_of_files_can_be_chosen(cli):
    table = "file_name,mask_file_name,text\na.png,m.png,a cup\nb.png,,a saucer\n"
    write_files("d", {f"{name}.png": picture_bytes() for name in "abm"} | {"metadata.csv": table})
    expected = {"a.png": "a cup", "b.png": "a saucer"}
    cli.ok("encode", "d", "-o", "k", "--pack", "--image-field", "file_name")
    assert captions("k") == expected
    assert cli.json("stats", "d", "--image-field", "mask_file_name")["images"] == 1
    cli.ok("encode", "d/a.png", "d/b.png", "-o", "k", "--pack")
    assert captions("k") == expected
    for archive in (shutil.make_archive("d", kind, ".", "d") for kind in ("zip", "tar")):
        cli.ok("encode", archive, "-o", f"{archive}.k", "--pack", "--image-field", "file_name")
        assert captions(f"{archive}.k") == {f"d/{name}": text for name, text in expected.items()}
        assert cli.json("stats", archive, "--image-field", "mask_file_name")["images"] == 1


@pytest.mark.parametrize("folder", ["a", "z", ""])
@pytest.mark.parametrize("statistics", [True, False])
def test_a_picture_that_parquet_names_is_stored_once_wherever_it_lies(tiny, folder, statistics):
    write_files("d", {f"m/{name}.png": picture_bytes(n) for n, name in enumerate("abc")})
    Path("d", folder).mkdir(exist_ok=True)
    images = [{"bytes": None, "path": "../" * bool(folder) + f"m/{name}.png"} for name in "ab"]
    table = pa.table({"image": images, "text": ["a cup", "a saucer"]})
    pq.write_table(table, Path("d", folder, "t.parquet"), write_statistics=statistics)
    result = vqtok.encode_files("d", "k", model=tiny, pack=True)
    assert sorted(captions("k").values()) == ["", "a cup", "a saucer"]
    assert result.passed_over == {}


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"images": [{"left": b"x", "right": b"y"}]}, "records of files"),
        ({"image": [{"bytes": "text", "path": "a.png"}]}, "no column of pictures"),
    ],
)
def test_a_named_parquet_file_that_is_not_read_says_why(cli, columns, cause):
    pq.write_table(pa.table(columns), "a.parquet")
    write_files(".", {"b.png": picture_bytes()})
    status, _, err = cli("encode", "a.parquet", "b.png", "-o", "k", "--pack")
    assert status == 1 and cause in err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_parquet_files_name_need_not_be_utf8(tiny):
    write_hub_parquet("a.parquet", [{"bytes": s[1], "path": s[0]} for s in SAMPLES])
    renamed = Path("a.parquet").rename("caf\udce9.parquet")
    assert vqtok.encode_files(renamed, "pack", model=tiny, pack=True).encoded == len(SAMPLES)
