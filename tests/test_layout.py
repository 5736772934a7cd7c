"""The package has the layers that docs/architecture.md says it has."""

import ast
import re

import pytest
from conftest import ROOT

PACKAGE = ROOT / "vqtok"
TABLE = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("## The package")[2]
LAYERS = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", TABLE, re.MULTILINE)


def layers_imported(source, package):
    """A public name such as `vqtok.load` is no layer, and so is allowed nowhere."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            module = node.module.split(".") if node.module else []
            names += [[*base, *module, alias.name] for alias in node.names]
    return {[*name, "vqtok"][1] for name in names if name[0] == "vqtok"} - {"__version__"}


def imports_of(layer):
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        package = list(path.parent.relative_to(ROOT).parts)
        yield path, layers_imported(path.read_text("utf-8"), package)


@pytest.mark.parametrize(
    "line",
    [
        "import vqtok.jobs.info as job",
        "from vqtok import jobs",
        "from vqtok.jobs import info",
        "from ..jobs import info",
        "def late():\n    from .. import jobs",
    ],
)
def test_every_way_to_import_is_seen(line):
    assert layers_imported(line, ["vqtok", "tokens"]) == {"jobs"}


def test_the_table_lists_the_whole_package():
    present = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in present if name[0] != "_"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down_the_table(layer):
    for path, imported in imports_of(layer):
        assert imported <= set(LAYERS[LAYERS.index(layer) :]), path


def test_stored_tokens_know_nothing_of_ranks():
    assert not any("distributed" in imported for _, imported in imports_of("tokens"))
