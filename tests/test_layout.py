import re

from conftest import ROOT


def test_imports_point_down_the_table_in_the_docs():
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("## The package")[2]
    layers = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", table, re.MULTILINE)
    for path in (ROOT / "vqtok").rglob("*.py"):
        layer = path.relative_to(ROOT / "vqtok").parts[0].removesuffix(".py")
        if not layer.startswith("__"):
            imported = re.findall(r"from vqtok\.(\w+)", path.read_text("utf-8"))
            assert set(imported) <= set(layers[layers.index(layer) :]), path
