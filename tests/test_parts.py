"""Packs that are made in parts."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import (
    contents,
    numbered,
    photo,
    picture_bytes,
    samples_of,
    tar_bytes,
    torchrun,
    write_files,
    zip_bytes,
)

import vqtok
from vqtok.jobs.encode import commit


def write_container(kind, members):
    """Its rows repeat their file names, so that a name depends on the rows before it."""
    path = Path("d", f"a.{kind}")
    path.parent.mkdir(exist_ok=True)
    if kind == "parquet":
        cells = [{"bytes": data, "path": f"{n % 7}.png"} for n, data in enumerate(members.values())]
        pq.write_table(pa.table({"image": cells}), path, row_group_size=5)
    elif kind == "npy":
        np.save(path, np.stack([photo(16, 16, seed) for seed in range(len(members))]))
    else:
        mode = "w:gz" if kind == "tgz" else "w"
        path.write_bytes(zip_bytes(members) if kind == "zip" else tar_bytes(members, mode))


@pytest.mark.parametrize("kind", ["loose", "tars", "tar", "tgz", "zip", "parquet", "npy"])
def test_parts_and_a_finish_give_what_one_job_gives(pack, reads, kind):
    if kind == "loose":
        write_files("d", numbered(15, 0, "cat/") | numbered(15, 0, "dog/"))
    elif kind == "tars":
        write_files("d", {f"{n}.tar": tar_bytes(numbered(5, 5 * n)) for n in range(6)})
    else:
        write_container(kind, numbered(30))
    options = {"shard_size": 2, "workers": 0}
    shares = [pack(part=(n, 3), **options).encoded for n in (2, 0)]
    assert kind == "tgz" or all(5 <= share <= 15 for share in shares)
    progress = vqtok.info("k")["done_so_far"]["images"] if sum(shares) else 0
    assert progress == len(reads) == sum(shares)
    shares.append(pack(part=(1, 3), **options).encoded)
    assert vqtok.info("k")["done_so_far"]["percent_of_bytes"] == 100
    with pytest.raises(vqtok.VqtokError, match="unfinished"):
        vqtok.TokenDataset("k")
    assert pack(part=(1, 3), **options).encoded == 0
    result = pack(**options)
    assert (sum(shares), result.images, len(reads)) == (30, 30, 30)
    pack(output="one", **options)
    assert contents("k") == contents("one")


def test_a_part_without_work_says_so(cli):
    write_files("d", numbered(3))
    assert "lower --shard-size" in cli.ok("encode", "d", "-o", "k", "--pack", "--part", "0/3")
    assert "no such model, file or folder" in cli.refuses("info", "k")


def test_a_finish_does_what_the_parts_left_or_saw_differently(pack):
    write_files("d", numbered(30))
    pack(part=(0, 2), shard_size=4)
    write_files("d", numbered(3, 100) | {"003.png": picture_bytes(999)})
    pack(part=(0, 3))
    assert 0 < pack().encoded < 30
    pack(output="one", shard_size=4)
    assert contents("k") == contents("one")


def test_a_finish_of_other_inputs_leaves_the_parts_their_work(pack):
    write_files("d", {f"{n}.tar": tar_bytes(numbered(2, 2 * n)) for n in range(4)})
    pack(part=(1, 2))
    assert pack("d/{0..1}.tar").encoded == 4
    assert (pack().encoded, len(samples_of("k"))) == (0, 8)


def test_a_rank_unpacks_only_its_share_of_a_zip(monkeypatch):
    from vqtok.sources.scan import Scan
    from vqtok.sources.selection import Selection

    write_container("zip", numbered(16))
    opened, real = [], zipfile.ZipFile.open
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *call: opened.append(call) or real(*call))
    shares = [
        [s.name for s in Scan([Path("d")], Selection()).samples(None, n, 8)] for n in range(8)
    ]
    assert len(opened) == len({name for share in shares for name in share}) == 16


def test_ranks_that_see_different_files_lose_and_double_nothing():
    write_files("d", numbered(30))
    Path("job.py").write_text("""
import os, shutil, vqtok
from vqtok.storage import inputs
if os.environ["RANK"] == "1":
    real = inputs._list
    inputs._list = lambda *call: (f := real(*call))._replace(files=f.files[:3] + f.files[9:])
vqtok.encode_files("d", "k", model="f16-v1", pack=True, shard_size=3, distributed=True)
""")
    torchrun("job.py")
    assert list(samples_of("k")) == list(numbered(30))


def test_wrong_parts_and_settings_are_refused(cli):
    write_files("d", numbered(4))
    line = ("encode", "d", "-o", "k", "--pack")
    for options in (("--part", "8/8"), ("--part", "3"), ("--limit", 1, "--prune")):
        assert options[0] in cli.refuses(*line, *options, status=2)
    assert "--part" in cli.refuses("encode", "d", "-o", "t", "--part", "0/2", status=2)
    assert "without --part" in cli.ok(*line, "--part", "0/1")
    assert "--size" in cli.refuses(*line, "--part", "1/2", "--size", 8)
    assert "images 4" in cli.ok("info", "k")


def test_a_commit_never_overwrites_one_that_came_between(pack, monkeypatch):
    write_files(".", numbered(2, 0, "d/") | numbered(2, 5, "e/") | numbered(2, 9, "f/"))
    pack()
    merged = commit._merged_index

    def interfere(*call, **options):
        monkeypatch.setattr(commit, "_merged_index", merged)
        os.remove("k/.vqtok.lock")  # as where there are no locks
        pack("f", append=True)
        return merged(*call, **options)

    monkeypatch.setattr(commit, "_merged_index", interfere)
    with pytest.raises(vqtok.VqtokError, match="another job"):
        pack("e", append=True)
    assert pack("e", append=True).encoded == 0 and len(samples_of("k")) == 6
