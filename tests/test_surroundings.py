"""Jobs on awkward disks, among other processes, and interrupted."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import (
    command,
    files_in,
    numbered,
    photo,
    picture_bytes,
    pictures_at,
    samples_of,
    tar_bytes,
    torchrun,
    write_files,
)

import vqtok

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or flock")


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
