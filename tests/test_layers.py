"""Imports run one way, in the order that docs/forking.md gives."""

import ast
import re

from tests.support.processes import ROOT

PACKAGE = ROOT / "trainer"


def imports():
    """Each (the part of trainer/ that imports, the dotted name that it imports)."""
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not part.startswith("__"):
                yield from ((part, f"{getattr(node, 'module', '')}.{name.name}".strip(".")) for name in node.names)


def test_a_part_imports_only_those_before_it():
    section = (ROOT / "docs/forking.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    order = re.findall(r"`(\w+)(?:/|\.py)`", "".join(re.findall(r"^\|.*", section, re.MULTILINE)))
    assert sorted(order) == sorted(path.stem for path in PACKAGE.glob("[!_]*") if path.suffix in ("", ".py"))
    own = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("trainer.")}
    assert [pair for pair in own if order.index(pair[0]) < order.index(pair[1])] == []


def test_only_the_engines_import_deepspeed_and_accelerate():
    assert {part for part, name in imports() if name.split(".")[0] in ("deepspeed", "accelerate")} == {"engines"}
