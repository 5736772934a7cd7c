"""Tars and zips as people make them."""

import gzip
import io
import json
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import webdataset
from conftest import captions, photo, picture_bytes, tar_bytes, write_files
from PIL import Image

import vqtok

A, B, C = (picture_bytes(seed) for seed in range(3))


@pytest.fixture(params=["s.tar", "s.tar.gz"])
def pack_of(request, cli):
    """Packs a tar's bytes, and gives the status, the JSON result and stderr."""

    def run(data, *options):
        write_files("d", {request.param: gzip.compress(data) if "gz" in request.param else data})
        status, out, err = cli(
            "encode", f"d/{request.param}", "-o", "k", "--pack", "--json", *options
        )
        return status, json.loads(out), err

    return run


@pytest.mark.parametrize(
    ("members", "kept"),
    [
        ("0.png 0.txt=first 1.png 0.png 0.txt=second", {"0.png": "first", "1.png": ""}),
        ("0.png 1.png 0.png 0.txt=second", {"0.png": "", "1.png": ""}),
        ("0.txt=first 0.png 0.txt=second 0.png", {"0.png": "first"}),
        ("0.png 0.png 0.txt=second", {"0.png": ""}),
        ("0.png 0.txt=first 0.jpg 0.txt=second 1.png", {"1.png": ""}),
        ("0.png 0.txt=first 1.png 0.txt=second", {"0.png": "first", "1.png": ""}),
    ],
)
def test_a_repeated_key_is_named_and_swaps_no_caption(pack_of, members, kept):
    parts = [member.partition("=") for member in members.split()]
    data = tar_bytes(
        [(name, text.encode() or picture_bytes(n)) for n, (name, _, text) in enumerate(parts)]
    )
    status, _, err = pack_of(data)
    assert status == 1 and "repeated" in err and captions("k") == kept
    assert pack_of(data)[0] == 1 and captions("k") == kept


def test_concatenated_tars_are_read_whole_and_other_trailing_data_is_named(pack_of):
    data = tar_bytes({"0.png": A}) + tar_bytes({"1.png": B})
    assert pack_of(data)[0] == 0 and len(captions("k")) == 2
    status, result, err = pack_of(data + b"junk" * 200)
    assert (status, result["images"]) == (1, 2) and "after its end marker" in err


def test_a_damaged_header_is_named_and_what_precedes_it_is_read(pack_of):
    data = bytearray(tar_bytes({f"{n}.png": A.ljust(1024) for n in range(4)}))
    data[3 * 1536 + 150] ^= 1
    status, _, err = pack_of(bytes(data))
    assert status == 1 and "only in part" in err and list(captions("k")) == ["0.png", "1.png"]


def test_members_are_known_by_content_where_their_names_do_not_tell(pack_of, f8):
    array, vector = io.BytesIO(), io.BytesIO()
    np.save(array, photo(16, 16, 1))
    np.save(vector, np.zeros(4))
    members = {"0.img": A, "0.cap": b"a cup", "1.npy": array.getvalue()}
    status, result, _ = pack_of(tar_bytes(members | {"2.png": C, "2.npy": vector.getvalue()}))
    assert (status, result["passed_over"]) == (0, {".npy": 1})
    assert captions("k") == {"0.img": "a cup", "1.npy": "", "2.png": ""}
    assert np.array_equal(vqtok.TokenDataset("k")[1]["tokens"], f8.encode(B).grid)


def test_an_archive_without_pictures_or_within_another_is_named(cli):
    inner = tar_bytes({"0.png": A})
    write_files(
        "d",
        {"0.tar": tar_bytes({"0.wav": b"x"}), "1.tar": tar_bytes({"in.tar": inner, "0.png": A})},
    )
    status, _, err = cli("encode", "d", "-o", "k", "--pack")
    assert status == 1 and "0.tar: gave no picture; it holds only .wav" in err and "in.tar" in err


def test_a_samples_text_reaches_each_of_its_pictures_and_no_others(pack_of):
    members = {"0.input.png": A, "0.outputs.txt": b"zero", "1.png": B, "1.info.json": b'{"n": 1}'}
    members |= {"2.png": A, "2.mask.png": B, "2.txt": b"two", "sub/2.png": C}
    members |= {"3.left.png": A, "3.left.txt": b"left", "3.right.png": B, "3.right.txt": b"right"}
    members |= {"cat.1.png": A, "cat.1.txt": b"one cat", "cat.2.png": B, "cat.3.txt": b"lost"}
    assert pack_of(tar_bytes(members))[0] == 0
    assert captions("k") == {
        **{"0.input.png": "", "1.png": "", "2.png": "two", "2.mask.png": "two"},
        **{"sub/2.png": "", "3.left.png": "left", "3.right.png": "right"},
        **{"cat.1.png": "one cat", "cat.2.png": ""},
    }
    assert pack_of(tar_bytes(members), "--caption-field", "outputs")[0] == 0
    assert {name for name, caption in captions("k").items() if caption} == {"0.input.png"}


def test_the_user_chooses_among_a_samples_pictures_and_texts(pack_of):
    sample = {"jpg": A, "mask.png": B, "txt": b"short", "json": b'{"long": "a cup", "class": 7}'}
    data = tar_bytes({f"{n}.{field}": value for n in (0, 1) for field, value in sample.items()})
    assert pack_of(data)[1]["picture_fields"] == {"jpg": 2, "mask.png": 2}
    options = ("--image-field", "mask", "--caption-field", "long", "--label-field", "class")
    _, result, _ = pack_of(data, *options, "--force")
    assert (result["picture_fields"], result["passed_over"]) == (
        {"mask.png": 2},
        {".jpg": 2, ".txt": 2},
    )
    assert [(s["name"], s["caption"], s["label"]) for s in vqtok.TokenDataset("k")] == [
        (f"{n}.mask.png", "a cup", 7) for n in (0, 1)
    ]


def test_links_within_a_tar_are_followed(pack_of):
    file = io.BytesIO(tar_bytes({"a/0.png": A, "a/0.txt": b"shared"}))
    with tarfile.open(fileobj=file, mode="a") as tar:
        for name, kind, target in (
            ("b/1.png", tarfile.LNKTYPE, "./a/0.png"),
            ("b/1.txt", tarfile.SYMTYPE, "../a/0.txt"),
            ("b/2.png", tarfile.SYMTYPE, "/outside/2.png"),
        ):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            tar.addfile(link)
    status, _, err = pack_of(file.getvalue())
    assert status == 1 and "b/2.png" in err
    assert captions("k") == {"a/0.png": "shared", "b/1.png": "shared"}


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_member_gives_the_plain_files_tokens(pack_of, f8, format):
    pixels = photo(128, 128)
    pixels[30:100] = 0
    Image.fromarray(pixels).save("a.ppm")
    line = f"cp --sparse=always a.ppm 0.ppm && tar --sparse --format={format} -cf sparse.tar 0.ppm"
    if subprocess.run(line, shell=True, capture_output=True).returncode:
        pytest.skip("needs GNU tar")
    assert pack_of(Path("sparse.tar").read_bytes())[0] == 0
    assert np.array_equal(vqtok.TokenDataset("k")[0]["tokens"], f8.encode("a.ppm").grid)


def test_shards_that_webdataset_wrote_are_read_as_it_reads_them(cli):
    with webdataset.TarWriter("s.tar") as shard:
        for n in range(3):
            fields = {"png": photo(16, 16, n), "txt": f"cup {n}", "cls": 2 - n, "json": {"n": n}}
            shard.write({"__key__": f"part/{n:04}", **fields})
    cli.ok("encode", "s.tar", "-o", "k", "--pack", "--store-json")
    theirs = webdataset.WebDataset("s.tar", shardshuffle=False).decode()
    for ours, sample in zip(vqtok.TokenDataset("k", fields=True), theirs, strict=True):
        assert (ours["name"], ours["caption"]) == (sample["__key__"] + ".png", sample["txt"])
        assert (ours["label"], json.loads(ours["fields"]["json"])) == (
            sample["cls"],
            sample["json"],
        )


@pytest.mark.parametrize("file", ["a.txt", "a.caption", "a.png.txt", "a.tags", "a.CAPTION"])
@pytest.mark.parametrize("kind", [None, "zip", "tar"])
def test_caption_files_under_the_names_that_tools_give_them(cli, file, kind):
    source = write_files("d", {"a.png": A, file: "a cup", "a.b.png": B, "a.b.txt": "another"})
    cli.ok("encode", shutil.make_archive("d", kind, "d") if kind else source, "-o", "k", "--pack")
    assert captions("k") == {"a.png": "a cup", "a.b.png": "another"}


def test_zips_from_macos_and_windows(cli):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {
            "d\\cafXX.png": A,
            "d\\cafXX.txt": b"a cup",
            "d/cafXX.json": b'{"gps": 1}',
            "__MACOSX/d/._cafe.png": b"x",
        }.items():
            archive.writestr(name, data)
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(b"cafXX", "café".encode()))
    result = cli.json("encode", "a.zip", "-o", "k", "--pack")
    assert (captions("k"), result["passed_over"]) == (
        {"d/café.png": "a cup"},
        {"hidden": 1, ".json": 1},
    )


@pytest.mark.parametrize("kind", ["zip", "gztar", "bztar", "xztar"])
def test_a_cut_archive_is_named(cli, kind):
    write_files("d", {f"{n}.png": picture_bytes(n, width=99, height=99) for n in range(4)})
    path = Path(shutil.make_archive("a", kind, "d"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    status, _, err = cli("encode", path, "-o", "k", "--pack")
    assert status == 1 and f"{path.name}: not a complete" in err
