"""Worker processes and batching change nothing but the speed."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import command, contents, photo, picture_bytes, save_photo, tar_bytes, write_files
from hypothesis import given
from hypothesis import strategies as st

import vqtok
from vqtok.runtime.batching import BatchLimits, in_batches
from vqtok.runtime.shared_memory import SharedBuffers, run_call
from vqtok.runtime.threads import inference_pool, inference_threads
from vqtok.runtime.workers import Workers

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def limits(pixels, threads=1):
    return BatchLimits.on(torch.device("cpu"))._replace(pixels=pixels, threads=threads)


@given(st.lists(st.sampled_from([None, 1, 2, 3, 50])), st.integers(1, 12), st.integers(1, 3))
def test_batches_have_one_shape_and_results_keep_their_order(keys, batch_pixels, threads):
    taken = []

    def items():
        for item in enumerate(keys):
            taken.append(item[1] or 0)
            yield item

    def start(batch):
        assert len({key for _, key in batch}) == 1
        assert len(batch) == 1 or sum(key for _, key in batch) <= batch_pixels
        return lambda: [-number for number, _ in batch]

    results = in_batches(
        items(), lambda item: item[1] and (item[1], item[1]), start, limits(batch_pixels, threads)
    )
    count = 0
    for count, ((number, key), result) in enumerate(results, 1):
        assert (number, result) == (count - 1, key and -number)
        assert sum(taken[number:-1]) <= (6 + 2 * threads) * batch_pixels
    assert count == len(keys)


def test_alternating_shapes_are_batched_across_the_stream():
    sizes = []

    def start(batch):
        sizes.append(len(batch))
        return lambda: batch

    list(in_batches([1, 2] * 8, lambda key: (key, 1), start, limits(4)))
    assert sizes == [4] * 4


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")
def test_threads_work_side_by_side_and_leave_the_hosts_threads_as_they_were():
    both, before = threading.Barrier(2, timeout=30), 4
    torch.set_num_threads(before)  # with the suite's one thread, every share would be alike

    def work(batch):
        if batch[0] in (4, 5):
            both.wait()
        return [(threading.current_thread() is threading.main_thread(), torch.get_num_threads())]

    sizes = [*[1] * 6, 3]  # the last is too large to share the cores
    found = in_batches(range(7), lambda n: (n, sizes[n]), lambda b: lambda: work(b), limits(1, 2))
    whole, share = (True, before), (False, 2)
    assert [result for _, result in found] == [*[whole] * 4, share, share, whole]
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == before


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (6, 6), (12, 6), (64, 8)])
def test_there_are_at_most_eight_threads_and_none_within_one(monkeypatch, cores, threads):
    cpu = torch.device("cpu")
    with inference_pool(2) as pool:
        monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
        assert (inference_threads(cpu), pool.submit(inference_threads, cpu).result()) == (
            threads,
            1,
        )


def test_tiles_in_threads_give_the_same_tokens_whatever_the_hosts_modes(monkeypatch):
    tokenizer, pixels = vqtok.load("f8", "cpu"), photo(200, 150)[None]
    tokenizer.tile_size = 64
    monkeypatch.setattr("vqtok.runtime.batching.inference_threads", lambda device: 1)
    expected = tokenizer.encode_pixels(pixels)
    monkeypatch.setattr("vqtok.runtime.batching.inference_threads", lambda device: 3)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert np.array_equal(tokenizer.encode_pixels(pixels), expected)


def test_an_inference_threads_error_reaches_the_job_and_ends_the_threads():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(
            in_batches(
                [6, 5, 4, 3, 2, 1, 0, 7],
                lambda n: (n, 1),
                lambda b: lambda: [1 / b[0]],
                limits(1, 2),
            )
        )
    assert threading.active_count() == before


def test_threads_give_what_one_batch_at_a_time_gives(crops, monkeypatch):
    monkeypatch.setattr("vqtok.runtime.batching._CPU_BATCH_PIXELS", 4000)
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(
            "vqtok.runtime.batching.inference_threads", lambda device, threads=threads: threads
        )
        psnr = vqtok.encode_files(crops, f"k{threads}", pack=True, metrics=True).psnr
        vqtok.decode_files(f"k{threads}", f"out{threads}")
        assert vqtok.measure(crops).figures()["psnr"] == pytest.approx(psnr, abs=1e-3)
        found.append(
            [
                np.array(vqtok.read_image(p), int)
                for p in sorted(Path(f"out{threads}").glob("*.png"))
            ]
        )
    assert contents("k1") == contents("k3") and len(found[0]) == 40
    assert np.abs(np.subtract(*found)).max() <= 1


@needs_proc
def test_workers_use_the_pipe_where_they_cannot_reach_the_buffers(monkeypatch):
    write_call = SharedBuffers.write_call
    monkeypatch.setattr(SharedBuffers, "write_call", lambda *call: write_call(*call) + 10_000)
    with Workers(1, "numpy") as pool:
        for value in range(3):
            assert pool.result(pool.submit(np.full, 2, value), "").tolist() == [value] * 2


def test_processes_give_what_one_process_gives_without_a_main_guard(cli):
    write_files("p", {f"{n:02}.png": picture_bytes(n, width=16 + n % 3) for n in range(40)})
    write_files("p", {"07.png": "junk", "30.png": "", "08.txt": "a cup"})
    alone = vqtok.encode_files("p", "one", pack=True, shard_size=9, workers=0)
    vqtok.decode_files("one", "one.out", workers=0)
    Path("script.py").write_text("""
import vqtok
print(vqtok.encode_files("p", "two", pack=True, shard_size=9, workers=2).failed)
vqtok.decode_files("two", "two.out", workers=2)
""")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{alone.failed}\n", "")
    assert (contents("one"), contents("one.out")) == (contents("two"), contents("two.out"))


def test_large_pictures_wait_for_the_main_process(f8, monkeypatch):
    monkeypatch.setattr("vqtok.sources.read_ahead._CHUNK_PIXELS", 3000)
    sides = [10, 60, 40, 40, 70]
    for number, side in enumerate(sides):
        save_photo(f"p/{number}.png", side, side)
    result = vqtok.encode_files("p", "t", model=f8, workers=0, max_pixels=4000)
    assert result.encoded == 4 and "over the limit of 4,000" in result.failed[0]
    assert np.array_equal(np.load("t/1.npy"), f8.encode("p/1.png").grid)


def workers_of(pid):
    children = [
        c for f in Path(f"/proc/{pid}/task").glob("*/children") for c in f.read_text().split()
    ]
    return [int(c) for c in children if b"LokyProcess" in Path(f"/proc/{c}/cmdline").read_bytes()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@needs_proc
@pytest.mark.parametrize("event", ["a worker dies", "Ctrl-C", "the job is killed"])
def test_a_job_and_its_workers_end_together(event):
    np.save("a.npy", np.stack([photo(64, 64)] * 3000))
    line = command("encode", "a.npy", "-o", "k", "--pack", "--shard-size", 9, "--size", 256)
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*line, "--workers", "2"], **options) as job:
        while job.poll() is None and not list(Path("k").glob("shard-*")):
            time.sleep(0.01)
        workers = workers_of(job.pid)
        if event == "Ctrl-C":
            os.killpg(job.pid, signal.SIGINT)
        else:
            os.kill(workers[0] if event == "a worker dies" else job.pid, signal.SIGKILL)
        errors = job.communicate(timeout=60)[1]
    assert job.returncode and len(workers) == 2 and not any(map(is_running, workers))
    assert "Traceback" not in errors
    assert ("a worker process died" in errors) == (event == "a worker dies")


def test_shards_that_workers_list_ahead_give_the_same_pack(tiny):
    for shard in range(3):
        members = {
            f"{n}.{kind}": picture_bytes(n) if kind == "png" else b"%d" % shard
            for n in range(4)
            for kind in ("png", "txt")
        }
        write_files("s", {f"{shard}.tar": tar_bytes(members)[: 6000 if shard == 1 else None]})
    write_files("s", {"3.tar": "junk", "4.tar": tar_bytes(members, "w:gz")})
    one, two = (vqtok.encode_files("s", f"k{n}", model=tiny, pack=True, workers=n) for n in (0, 2))
    assert (one.failed, one.passed_over, contents("k0")) == (
        two.failed,
        two.passed_over,
        contents("k2"),
    )
    assert len(one.failed) == 2 and one.encoded > 12


@needs_proc
def test_a_buffer_is_reused_only_when_its_arrays_are_gone():
    buffers = SharedBuffers()

    def arrays(value):
        buffer = buffers.write_call(list, [np.full((2, 9), value)])
        return buffer, buffers.read_result(buffer, run_call(os.getpid(), buffer))

    first, (array,) = arrays(1)
    view = torch.from_numpy(array[1:])
    del array
    assert arrays(2)[0] != first and view.tolist() == [[1] * 9]
    del view
    assert buffers.write_call(list) == first
    buffers.close()
