"""Reading stays bounded, and what stops it is named truly."""

import gzip
import io
import json
import re
import struct
import subprocess
import sys
import tarfile
import tempfile
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import captions, picture_bytes, pictures_at, tar_bytes, write_files, zip_bytes

import vqtok
from vqtok.sources import arrow

MIB = 1 << 20
needs_limits = pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")


def peak_mib(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / MIB
    finally:
        tracemalloc.stop()


def dry_run(prelude, *arguments):
    """In a process of its own."""
    script = f"import resource, sys\n{prelude}\nfrom vqtok.cli import main\nmain()"
    line = [sys.executable, "-c", script, "encode", *arguments, "--dry-run"]
    return subprocess.run(line, capture_output=True, text=True)


def windows_zip(members, encoding, *, unicode_paths=False):
    class Member(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(encoding), self.flag_bits

    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, data in members.items():
            member = Member(name)
            if unicode_paths:
                field = struct.pack("<BI", 1, zlib.crc32(name.encode(encoding))) + name.encode()
                member.extra = struct.pack("<HH", 0x7075, len(field)) + field
            archive.writestr(member, data)
    return "a.zip"


def test_zips_with_names_in_a_code_page(pack):
    result = pack(windows_zip(pictures_at("ソファ/1.png", "ソース/2.png", "椅子/3.png"), "cp932"))
    assert len(result.classes) == 3 and "not UTF-8" in result.notes[0]
    result = pack(windows_zip(pictures_at("猫/1.png", "狗/2.png"), "gbk", unicode_paths=True), "k2")
    assert (result.classes, result.notes) == (["狗", "猫"], [])


def test_deflate64_is_refused_once(pack):
    data = bytearray(zip_bytes(pictures_at("1.png", "2.png")))
    for header in list(re.finditer(b"PK\x01\x02", data)):
        data[header.start() + 10] = 9
    (problem,) = pack(write_files("d", {"a.zip": data})).failed
    assert "deflate64" in problem and "Download" not in problem


@pytest.mark.parametrize("name", ["a.parquet", "a.tar", "a.zip", "a.arrow"])
def test_a_git_lfs_pointer_is_named(pack, name):
    write_files("d", {name: "version https://git-lfs.github.com/spec/v1\noid sha256:ab\n"})
    assert "git lfs pull" in pack().failed[0]


@pytest.mark.parametrize("kind", ["zip", "tgz"])
def test_a_video_is_passed_over_by_its_first_bytes(pack, kind):
    members = pictures_at("a.png") | {"clip.mp4": bytes(40 * MIB)}
    write_files(
        "d", {f"a.{kind}": zip_bytes(members) if kind == "zip" else tar_bytes(members, "w:gz")}
    )
    result, peak = peak_mib(pack)
    assert (result.images, result.passed_over) == (1, {".mp4": 1}) and peak < 20


@pytest.mark.parametrize("before", [{}, pictures_at("a.png", "b.png")])
def test_a_huge_tar_header_is_refused_unread(pack, before):
    header = tarfile.TarInfo("././@LongLink")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 40 * MIB
    start = tar_bytes(before).rstrip(b"\0")
    start += bytes(-len(start) % 512)
    data = start + header.tobuf(tarfile.GNU_FORMAT) + b"a" * header.size
    write_files("d", {"a.tgz": gzip.compress(data, 1)})
    del data
    result, peak = peak_mib(pack)
    assert "header is over the limit" in result.failed[0] and peak < 20


def test_rows_that_repeat_a_large_cell_are_read_a_few_at_a_time():
    cells = pa.DictionaryArray.from_arrays(pa.array([0] * 256, pa.int32()), [bytes(MIB)])
    pq.write_table(pa.table({"png": cells}), "a.parquet", store_schema=False)
    with arrow.opened("a.parquet") as file:
        assert peak_mib(lambda: sum(1 for _ in file.rows(["png"])))[1] < 80


def test_a_repeated_class_name_gets_its_number(pack):
    names = ["crane", *(f"class {n}" for n in range(1, 21_840)), "crane"]
    about = {"info": {"features": {"label": {"_type": "ClassLabel", "names": names}}}}
    table = pa.table({"png": [picture_bytes()], "label": [21_840]})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), "a.parquet")
    assert pack("a.parquet").classes == [*names[:-1], "crane (21840)"]


def test_a_full_temp_folder_stores_no_cut_caption(pack, monkeypatch):
    class Small(io.BytesIO):
        def write(self, data):
            super().write(data[: max(0, 2500 - self.tell())])
            if self.tell() == 2500:
                raise OSError(28, "No space left on device")

    members = {
        f"{n}.{kind}": b"w" * 1000 if kind == "txt" else picture_bytes(n)
        for n in range(4)
        for kind in ("png", "txt")
    }
    write_files("d", {"a.tgz": tar_bytes(members, "w:gz"), "b.png": picture_bytes()})
    monkeypatch.setattr(tempfile, "SpooledTemporaryFile", lambda size: Small())
    (problem,) = pack().failed
    assert "TMPDIR" in problem and captions("k") == {"b.png": ""}


@needs_limits
def test_tables_need_one_open_file_and_say_when_they_lack_room():
    rows = (json.dumps({"file_name": f"{n}.png", "text": "word " * 200}) for n in range(100))
    table = "\n".join(rows)
    for part in range(50):
        write_files(f"d/{part}", {"0.png": picture_bytes(), "metadata.jsonl": table})
    done = dry_run("resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))", "d")
    assert "50 with a caption" in done.stdout, done.stderr
    done = dry_run(f"resource.setrlimit(resource.RLIMIT_FSIZE, ({MIB}, {MIB}))", "d")
    assert done.stderr.count("\n") == 1 and "TMPDIR" in done.stderr


@needs_limits
def test_only_inputs_that_need_a_missing_module_fail():
    write_files("d", pictures_at("a.png") | {"b.tar.xz": tar_bytes(pictures_at("0.png"), "w:xz")})
    prelude = "sys.modules.update(lzma=None, sqlite3=None, pandas=None)"
    done = dry_run(prelude, "d")
    assert "1 image found" in done.stdout and "lzma module" in done.stderr
    write_files("d", {"metadata.csv": "file_name,text\na.png,a\n"})
    assert "sqlite3 module" in dry_run(prelude, "d").stderr
    when = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns", "Mars/Olympus"))
    pq.write_table(pa.table({"png": [picture_bytes()], "when": when}), Path("a.parquet"))
    done = dry_run(prelude, "a.parquet", "--caption-field", "when")
    assert "2023-11-14 22:13:20.123456789Z" in done.stdout, done.stderr
    assert vqtok.encode_files("a.parquet", dry_run=True).left_out == ["when"]
