"""Packs that are made in parts, and that grow."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import (
    command,
    contents,
    files_in,
    meanings,
    photo,
    picture_bytes,
    pictures_at,
    samples_of,
    shards_of,
    tar_bytes,
    torchrun,
    write_files,
    zip_bytes,
)

import vqtok
from vqtok.jobs.encode import commit
from vqtok.sources import read_ahead

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or flock")


def numbered(count, first=0, folder=""):
    return pictures_at(*(f"{folder}{n:03}.png" for n in range(first, first + count)))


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


@pytest.fixture
def reads(monkeypatch):
    """The names of the samples whose bytes were read."""
    found, read = [], read_ahead._read
    monkeypatch.setattr(
        read_ahead,
        "_read",
        lambda request, *rest: found.append(request.sample.name) or read(request, *rest),
    )
    return found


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
    progress = vqtok.info("k")["uncommitted"]["images"] if sum(shares) else 0
    assert progress == len(reads) == sum(shares)
    shares.append(pack(part=(1, 3), **options).encoded)
    assert vqtok.info("k")["uncommitted"]["percent_of_input"] == 100
    with pytest.raises(vqtok.VqtokError, match="unfinished"):
        vqtok.TokenDataset("k")
    assert pack(part=(1, 3), **options).encoded == 0
    result = pack(**options)
    assert (sum(shares), result.images, len(reads)) == (30, 30, 30)
    pack(output="one", **options)
    assert contents("k") == contents("one")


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


def test_a_disk_that_ignores_case_loses_no_token_file(tiny):
    write_files("p", numbered(3, 0, "Cats/"))
    vqtok.encode_files("p", "t", model=tiny)
    os.rename("p/Cats", "p/cats")
    with pytest.MonkeyPatch.context() as patch:
        # The second name for the folder appears only once it has been listed.
        patch.setattr("vqtok.jobs.encode.files.Encoder.count", lambda *_, **__: None)
        real = vqtok.jobs.encode.files.scan_inputs
        patch.setattr(
            "vqtok.jobs.encode.files.scan_inputs",
            lambda *call, **options: os.symlink("Cats", "t/cats") or real(*call, **options),
        )
        result = vqtok.encode_files("p", "t", model=tiny, force=True, prune=True)
    assert (result.images, result.dropped, len(os.listdir("t/Cats"))) == (3, 0, 3)


def test_names_that_differ_only_in_case_decode_to_different_files(pack, cli):
    write_files("d", {"a.tar": tar_bytes(pictures_at("A.png", "a.png"))})
    cli.ok("decode", pack().output, "-o", "out", "--force")
    assert len({name.casefold() for name in files_in("out")}) == 2


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EILSEQ])
def test_a_name_that_the_disk_refuses_fails_only_its_sample(tiny, monkeypatch, code):
    def replace(source, target, real=os.replace):
        if "001" in str(target):
            raise OSError(code, os.strerror(code))
        real(source, target)

    write_files("d", numbered(3))
    monkeypatch.setattr(os, "replace", replace)
    result = vqtok.encode_files("d", "t", model=tiny)
    assert result.encoded == 2 and os.strerror(code) in result.failed[0]


def test_a_row_named_after_a_drive_stays_inside(pack):
    pq.write_table(
        pa.table({"image": [{"bytes": picture_bytes(), "path": "D:x.png"}]}), "a.parquet"
    )
    pack("a.parquet")
    assert list(samples_of("k")) == ["x.png"]


@needs_linux
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_disk_without_locks_is_written_all_the_same(pack, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", flock)
    write_files(".", numbered(2, 0, "d/") | {"k/.vqtok.lock": "1\nanother host\n"})
    assert pack().encoded == 2


@needs_linux
def test_a_command_that_a_rank_starts_works_alone(f8_v1):
    f8_v1.encode(photo()).save("t.npy")
    Path("job.py").write_text(f"""
import os, subprocess
if os.environ["RANK"] == "1":
    subprocess.run({command("decode", "t.npy")}, check=True, timeout=100)
""")
    assert "t.decoded.png" in torchrun("job.py")


def test_a_rerun_removes_what_a_killed_job_was_writing(cli):
    write_files("d", numbered(2, 0, "sub/"))
    for line in (
        ("encode", "d", "-o", "t"),
        ("encode", "d", "-o", "k", "--pack"),
        ("decode", "k", "-o", "out"),
    ):
        cli.ok(*line)
        partial = Path(line[3], "" if "--pack" in line else "sub", ".0123456789ab.partial")
        partial.write_bytes(b"half")
        cli.ok(*line)
        assert not partial.exists()


@needs_linux
def test_a_second_interrupt_ends_a_job_whose_workers_hang():
    np.save("a.npy", np.stack([photo(16, 16)] * 3000))
    line = command("encode", "a.npy", "-o", "t", "-m", "f8-v1", "--size", 128, "--workers", 2)
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, start_new_session=True) as job:
        while job.poll() is None and len(list(Path("t").glob("*.npy"))) < 50:
            time.sleep(0.01)
        os.killpg(job.pid, signal.SIGSTOP)
        job.send_signal(signal.SIGCONT)
        for sent in (signal.SIGINT, signal.SIGINT, signal.SIGCONT):
            time.sleep(1)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, sent)
        try:
            assert "Traceback" not in job.communicate(timeout=30)[1]
        finally:
            job.kill()


@needs_linux
def test_too_few_open_files_give_one_line():
    write_files("d", numbered(20))
    line = command("encode", "d", "-o", "k", "--pack", "-m", "f8-v1", "--workers", 2)
    done = subprocess.run(
        ["sh", "-c", 'ulimit -n 16; exec "$@"', "sh", *line], capture_output=True, text=True
    )
    assert done.returncode == 0 or done.stderr.count("\n") == 1, done.stderr
