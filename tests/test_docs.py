"""The manual's links, paths, flags and Python sessions are true."""

import doctest
import re
import shutil
from pathlib import Path

import pytest
import typer
from conftest import ROOT

import vqtok
from vqtok.cli import app

MANUAL = [ROOT / "README.md", ROOT / "models" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_PROGRAMS = {"--nproc-per-node", "--logdir", "--only"}


def text_of(page):
    return page.read_text("utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*MANUAL, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_the_flags_of_the_manual_are_those_of_the_commands():
    root = typer.main.get_command(app)
    options = [option for one in (root, *root.commands.values()) for option in one.params]
    real = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", "".join(map(text_of, MANUAL))))
    assert named - real == OTHER_PROGRAMS | {"--help"}


def test_the_architecture_page_names_real_files():
    paths = re.findall(r"`([\w/]+\.py)`", text_of(ROOT / "docs" / "architecture.md"))
    assert len(paths) > 30
    assert [p for p in paths if not ((ROOT / "vqtok" / p).exists() or (ROOT / p).exists())] == []


@pytest.mark.parametrize("page", ["api.md", "images.md", "formats.md"])
def test_python_sessions_print_what_they_show(page):
    shutil.copytree(ROOT / "examples", "examples")
    vqtok.encode_files("examples/coffee.jpg", Path("coffee.npy"))
    (session,) = re.findall(r"```pycon\n(.*?)```", text_of(ROOT / "docs" / page), re.DOTALL)
    test = doctest.DocTestParser().get_doctest(session, {}, page, None, 0)
    outcome = doctest.DocTestRunner().run(test)
    assert outcome.attempted and not outcome.failed
