"""Python's errors name keywords, and the command line's name flags."""

import ast
import re

import pytest
from conftest import ROOT, save_photo

import vqtok
from vqtok.cli.flags import with_flags


def library_strings():
    """The strings that a user may see, which leaves docstrings out."""
    for path in (ROOT / "vqtok").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes if path.parent.name != "cli" else ():
            if isinstance(node, ast.Constant) and node not in docstrings:
                yield str(node.value)


def test_the_library_names_no_flag_and_each_of_its_keywords_has_one():
    text = "\n".join(library_strings())
    other_commands = {"--dereference", "-o imported.safetensors"}
    assert set(re.findall(r"(?<![\w-])(?:--[a-z][\w-]+|-[mo]\b(?: \S+)?)", text)) == other_commands
    keywords = set(re.findall(r"`(\w+)[`=]", text))
    assert {name for name in keywords if "`" in with_flags(f"`{name}`")} == {"rank"}


@pytest.mark.parametrize(
    ("keyword", "flag"),
    [
        ("`force=True`", "--force"),
        ("`output='out/'`", "-o out/"),
        ("`start_from`, `tables`, `kind='images'`", "--from, --table, --as images"),
        ("`shape=(16, 16)` and `part=(7, 8)`", "--shape 16x16 and --part 7/8"),
        ("`layout=['{split}/*', '**']`", "--layout '{split}/*' --layout '**'"),
        ("`model='a; rm b'`", "-m 'a; rm b'"),
        ("`realism=nan`", "--realism nan"),
        ("`id`.png", "`id`.png"),
    ],
)
def test_keywords_become_flags(keyword, flag):
    assert with_flags(keyword) == flag


def test_errors_and_failures_speak_the_callers_language(cli):
    save_photo("p/small.png", 8, 8)
    save_photo("p/large.png")
    vqtok.encode_files("p/small.png")
    with pytest.raises(vqtok.VqtokError, match="Pass `force=True` to"):
        vqtok.encode_files("p/small.png")
    assert "Pass --force to" in cli.refuses("encode", "p/small.png")
    assert "with `max_pixels` if" in vqtok.encode_files("p", "t", max_pixels=100).failed[0]
    _, out, err = cli("encode", "p", "-o", "t", "--max-pixels", 100, "--json")
    assert "with --max-pixels if" in out and "with --max-pixels if" in err
