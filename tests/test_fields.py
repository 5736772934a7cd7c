"""Tables that are joined to pictures, and which fields are stored."""

import gzip
import json
import os
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import (
    captions,
    meanings,
    photo,
    picture_bytes,
    pictures_at,
    tar_bytes,
    write_files,
    zip_bytes,
)

import vqtok

LINE = ("encode", "d", "-o", "k", "--pack")
PLACE = b'{"geo": {"latitude": 48.8584}, "url": "here"}'


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def fields(pack="k"):
    dataset = vqtok.TokenDataset(pack)
    return [dataset.read(index).info.texts for index in range(len(dataset))]


def test_coco_as_it_is_downloaded(pack):
    tables = []
    for number, split in enumerate(("train2017", "val2017")):
        notes = [{"image_id": number, "caption": f"{word} {number}"} for word in ("a", "b")]
        table = {"images": [{"id": number, "file_name": f"{number}.png"}], "annotations": notes}
        write_files("d", {f"{split}.zip": zip_bytes(pictures_at(f"{split}/{number}.png"))})
        write_files("d", {f"annotations/captions_{split}.json": json.dumps(table)})
        tables.append(f"d/annotations/captions_{split}.json")
    assert pack().unread == tables
    assert pack(tables=tables).unread == []
    assert list(meanings("k").values()) == [("train", None, "a 0"), ("validation", None, "a 1")]
    assert vqtok.TokenDataset("k").captions(1) == ["a 1", "b 1"]


def test_flickr8k(pack):
    table = 'image,caption\n1.png,A cat .\n2.png,"A dog , running"\n1.png,A cat sits .\n'
    write_files("d", pictures_at("Images/1.png", "Images/2.png") | {"captions.txt": table})
    pack(tables="d/captions.txt")
    dataset = vqtok.TokenDataset("k")
    assert list(map(dataset.captions, (0, 1))) == [["A cat .", "A cat sits ."], ["A dog , running"]]


def test_a_kaggle_table_is_joined_by_stem_and_kept_for_reruns(cli):
    files = pictures_at("train_images/1.png", "train_images/2.png", "test_images/3.png")
    write_files("d", files | {"train.csv": "Id,breed,fold\n1,pug,train\n2,lab,val\n"})
    message = cli.refuses(*LINE, "--label-field", "breed", status=2)
    assert "--label-field" in message and "train.csv with --table" in message
    assert "Id, breed, fold" in cli.refuses(*LINE, "--table", "d/train.csv")
    options = ("--image-field", "id", "--label-field", "breed", "--split-field", "fold")
    cli.ok(*LINE, "--table", "d/train.csv", *options)
    expected = [("train", "pug", ""), ("validation", "lab", ""), ("test", None, "")]
    assert [meanings("k")[name] for name in files] == expected
    os.chdir("d")
    assert cli.json("encode", ".", "-o", "../k", "--pack")["updated"] == 0
    os.rename("train.csv", "other.csv")
    assert "--table" in cli.refuses("encode", ".", "-o", "../k", "--pack")


@pytest.mark.parametrize(
    "path",
    ["set.zip/a/1.png", "set/a/1.png", "a/1.png", "a/1", "1.png", "1.JPG", "C:\\theirs\\1.png"],
)
@pytest.mark.parametrize("kind", ["tsv", "jsonl", "parquet"])
def test_a_row_finds_its_picture_inside_an_archive(pack, path, kind):
    write_files("d", {"set.zip": zip_bytes(pictures_at("a/1.png", "a/2.png"))})
    write_files(".", {"t.tsv": f"Path\tCAPTION\n{path}\tone\n"})
    write_files(".", {"t.jsonl": lines({"Path": path, "CAPTION": "one"})})
    pq.write_table(pa.table({"Path": [path], "CAPTION": ["one"]}), "t.parquet")
    assert pack(tables=f"t.{kind}").without_row == 1
    assert captions("k") == {"set.zip/a/1.png": "one", "set.zip/a/2.png": ""}


def test_ids_as_a_spreadsheet_rewrites_them(cli):
    write_files("d", pictures_at("007.png", "120.png", "123456789012.png"))
    write_files(".", {"t.csv": "Results;\r\nImage ID;Label\r\n7;1\r\n120;2\r\n"})
    cli.ok(*LINE, "--table", "t.csv")
    assert [label for _, label, _ in meanings("k").values()] == [1, 2, None]
    write_files(".", {"t.csv": "image_id;label\n120;2\n1,23457E+11;3\n"})
    assert "rounded" in cli.refuses(*LINE, "--table", "t.csv")


def test_a_row_is_never_given_to_another_picture_of_its_name(cli):
    write_files("d", pictures_at("a/1.png", "b/1.png", "b/2.png"))
    write_files(".", {"t.csv": "file,text\n1.png,one\n"})
    assert "fits both" in cli.refuses(*LINE, "--table", "t.csv", status=2)
    write_files(".", {"t.csv": "file,text\na/1.png,one\na/2.png,gone\n"})
    cli.ok(*LINE, "--table", "t.csv")
    assert captions("k") == {"a/1.png": "one", "b/1.png": "", "b/2.png": ""}
    write_files(".", {"t.csv": "file,text\n9.png,nine\n"})
    assert "t.csv: none of its rows" in cli.refuses(*LINE, "--table", "t.csv", status=2)


def test_tables_add_up_and_rows_that_disagree_fail_their_picture(pack):
    pq.write_table(
        pa.table({"key": ["a", "b"], "png": [picture_bytes()] * 2, "text": ["x", "y"]}), "a.parquet"
    )
    write_files(".", {"1.csv": "file,label\na,cat\nb,cat\n", "2.csv": "file,class\nb,dog\n"})
    (problem,) = pack("a.parquet", tables=["1.csv", "2.csv"]).failed
    assert "labels cat and dog" in problem and meanings("k") == {"a": (None, "cat", "x")}


@pytest.mark.parametrize("inside", ["images/{}", "images.zip"])
def test_a_metadata_table_reaches_down_by_file_name(pack, inside):
    files = pictures_at("1.png", "2.png")
    files = (
        {inside: zip_bytes(files)}
        if "zip" in inside
        else {inside.format(n): d for n, d in files.items()}
    )
    rows = [{"file_name": f"{n}.png", "text": text} for n, text in ((1, "a"), (2, "b"), (1, "c"))]
    write_files("d", files | {"metadata.jsonl": lines(*rows)})
    pack()
    assert fields() == [{"txt": "a", "captions": '["a", "c"]'}, {"txt": "b"}]
    assert pack(tables="none").captioned == 0


def test_a_second_picture_in_a_row_is_asked_about(cli):
    row = {"file_name": "images/1.png", "conditioning_image": "edges/1.png", "text": "a photo"}
    write_files("d", pictures_at("images/1.png", "edges/1.png") | {"metadata.jsonl": lines(row)})
    assert "conditioning_image" in cli.refuses(*LINE, status=2)
    cli.ok(*LINE, "--image-field", "file_name")
    assert meanings("k") == {"images/1.png": (None, None, "a photo")}


def test_a_tables_labels_hold_beside_caption_files_and_a_mistyped_field_is_refused(cli):
    table = "file_name,breed\na.png,pug\nb.png,lab\n"
    write_files("d", pictures_at("a.png", "b.png") | {"a.txt": "a pug", "metadata.csv": table})
    cli.ok(*LINE, "--label-field", "breed")
    assert meanings("k") == {"a.png": (None, "pug", "a pug"), "b.png": (None, "lab", "")}
    for option in ("--caption-field", "--label-field", "--split-field", "--fields"):
        assert option in cli.refuses(*LINE, option, "captoin", status=2)


def test_a_label_beyond_the_declared_classes_is_refused(pack):
    write_files("d", pictures_at("a.png", "b.png"))
    about = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["x", "y"]}}}}
    table = pa.table({"file_name": ["a.png", "b.png"], "label": [1, 7]})
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(about)}), "d/metadata.parquet"
    )
    assert "only 2 classes" in pack().failed[0] and meanings("k") == {"a.png": (None, "y", "")}


def test_columns_are_taken_by_exact_name_or_when_named(pack):
    columns = {"png": [picture_bytes()], "prompt_id": ["p7"], "nsfw_label": ["no"], "Label": [3]}
    pq.write_table(pa.table(columns), "a.parquet")
    assert pack("a.parquet").left_out == ["nsfw_label", "prompt_id"]
    assert (meanings("k"), fields()) == ({"000000": (None, 3, "")}, [{}])
    pack("a.parquet", fields="all")
    assert fields() == [{"prompt_id": "p7", "nsfw_label": "no", "Label": "3"}]


@pytest.mark.parametrize("kind", [None, "zip", "tar", "gztar"])
def test_only_what_was_asked_for_is_stored_and_a_rerun_keeps_it(cli, kind):
    write_files("p", pictures_at("a.png") | {"a.png.json": PLACE, "a.cls": "7", "a.note": "hi"})
    line = ("encode", shutil.make_archive("p", kind, "p") if kind else "p", "-o", "k", "--pack")
    assert "left out: json, note; store them with --fields or --store-json" in cli.ok(*line)
    assert (meanings("k"), fields()) == ({"a.png": (None, 7, "")}, [{}])
    for options in (("--fields", "url,note", "--fields", "geo.latitude"), ()):
        cli.ok(*line, *options)
        assert fields() == [{"url": "here", "note": "hi", "geo.latitude": "48.8584"}]
    for options in (("--fields", "none", "--store-json"), ()):
        cli.ok(*line, *options)
        assert fields() == [{"json": PLACE.decode()}]
    cli.ok("export", "k", "-o", "a.parquet")
    assert "48.8584" not in str(pq.read_table("a.parquet").to_pylist())
    cli.ok(*line, "--no-store-json")
    assert fields() == [{}]


def test_a_token_folder_keeps_its_options_too(cli):
    write_files("d", pictures_at("a.png") | {"a.json": PLACE})
    cli.ok("encode", "d", "-o", "t")
    for options in (("--caption-field", "url"), ()):
        cli.ok("encode", "d", "-o", "t", *options)
        assert vqtok.load_tokens("t/a.npy").info.texts == {"txt": "here"}


def test_a_stored_field_is_not_taken_for_the_caption(pack):
    pq.write_table(pa.table({"png": [picture_bytes()], "tags": ["a, b"]}), "a.parquet")
    assert pack("a.parquet", fields="tags").captioned == 0 and captions("k") == {"000000": ""}


def test_a_gzipped_caption_is_read_and_a_cut_one_is_named(pack):
    text = gzip.compress(b"a cup")
    members = pictures_at("0.png", "1.png") | {"0.txt.gz": text, "1.txt.gz": text[:-6]}
    write_files(".", {"a.tgz": tar_bytes(members, "w:gz")})
    assert "1.txt.gz" in pack("a.tgz").failed[0] and captions("k") == {"0.png": "a cup"}


def test_captions_in_records_need_their_key(pack):
    sentences = [[{"raw": "a cup", "id": 1}, {"raw": "tea", "id": 2}]]
    pq.write_table(pa.table({"png": [picture_bytes()], "sentences": sentences}), "a.parquet")
    with pytest.raises(vqtok.UsageError, match=r"caption_field='sentences\.raw'"):
        pack("a.parquet", caption_field="sentences")
    pack("a.parquet", caption_field="sentences.raw")
    assert vqtok.TokenDataset("k").captions(0) == ["a cup", "tea"]


def test_lists_of_pictures_share_their_row(pack):
    cells = [
        [{"bytes": data, "path": name} for name, data in pictures_at("a.png", "b.png").items()],
        [],
    ]
    pq.write_table(
        pa.table({"images": cells, "hash": [b"x", b"y"], "text": ["two", "none"]}), "a.parquet"
    )
    assert pack("a.parquet").passed_over == {"row without a picture": 1}
    assert captions("k") == {"a.png": "two", "b.png": "two"}


def test_what_save_to_disk_wrote(pack):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["z", "a"])}
    features = datasets.Features(features | {"text": datasets.Value("string")})
    splits = {
        split: datasets.Dataset.from_dict(
            {"image": [{"bytes": picture_bytes(n)}], "label": [n], "text": [split]}, features
        )
        for n, split in enumerate(("train", "test"))
    }
    datasets.DatasetDict(splits).save_to_disk("d")
    datasets.load_from_disk("d").map(lambda row: {"text": "mapped"})
    result = pack()
    assert (result.classes, result.unread) == (["z", "a"], [])
    assert sorted(meanings("k").values()) == [("test", "a", "test"), ("train", "z", "train")]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_npz_of_fid_tools(pack, tiny, save):
    stack = np.stack([photo(16, 16, seed) for seed in range(3)])
    save("a.npz", stack, np.arange(3), mu=np.zeros(4))
    assert pack("a.npz").failed == []
    grids = [sample["tokens"].tolist() for sample in vqtok.TokenDataset("k")]
    assert grids == [tiny.encode(pixels).grid.tolist() for pixels in stack]
    save("b.npz", mu=np.zeros(4))
    assert "no uint8 array" in pack("b.npz", "k2").failed[0]


@pytest.mark.parametrize("absolute", [False, True])
def test_a_parquet_path_does_not_reach_outside(pack, absolute):
    write_files(".", pictures_at("private/a.png", "d/b.png"))
    path = os.path.abspath("private/a.png") if absolute else "../private/a.png"
    cells = [{"bytes": None, "path": path}, {"bytes": None, "path": "b.png"}]
    pq.write_table(pa.table({"image": cells}), Path("d/t.parquet"))
    assert "outside the inputs" in pack().failed[0] and list(captions("k")) == ["t.parquet/b.png"]
