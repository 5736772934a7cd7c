"""Progress in Python and in a log, and shell completion."""

import itertools
import os
import subprocess
from types import SimpleNamespace

import pytest
from conftest import command, tiny_recipe

import vqtok
from vqtok.cli.progress import ProgressDisplay
from vqtok.runtime.progress import Estimate


def test_every_job_reports_how_much_is_done_of_its_total(crops, tiny):
    jobs = [
        (40, lambda **hook: vqtok.encode_files(crops, "k", model=tiny, pack=True, **hook)),
        (40, lambda **hook: vqtok.decode_files("k", "out", **hook)),
        (40, lambda **hook: vqtok.measure(crops, models=tiny, **hook)),
        (40, lambda **hook: vqtok.export("k", "parquet/", **hook)),
        (10, lambda **hook: vqtok.train(crops, "run", tiny_recipe(), **hook)),
    ]
    for total, job in jobs:
        calls = []
        job(on_progress=lambda *call, calls=calls: calls.append(call))
        assert calls == [(done + 1, total) for done in range(total)]


def test_a_logged_line_has_the_time_left_at_this_jobs_own_rate(monkeypatch, capsys):
    clock = itertools.count(0, 20)
    monkeypatch.setattr("vqtok.cli.progress.time", SimpleNamespace(monotonic=lambda: next(clock)))
    with ProgressDisplay("encoding", quiet=False) as progress:
        for done in (5000, 5100, 5200):
            progress(done, Estimate(30_000))
    line = "encoding 5,100 of about 30,000 images, 5.0/s, 1 h 23 min left\n"
    assert capsys.readouterr().err == line


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("vqtok en", "encode"),
        ("vqtok stats --device c --rea", "--realism"),
        ("vqtok decode -m llamagen-t", "llamagen-t2i-f16"),
    ],
)
def test_the_shell_completes_commands_options_and_models(words, expected):
    asked = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    settings = os.environ | asked | {"_VQTOK_COMPLETE": "complete_bash"}
    done = subprocess.run(command(), env=settings, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == ([expected], "")
