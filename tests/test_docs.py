import ast
import re
from dataclasses import fields
from pathlib import Path

import pytest

from whisperjet import Options

ROOT = Path(__file__).parent.parent
LAYERS = [
    "errors progress dims cores options results network folding",
    "checkpoint audio",
    "engine",
    "backends",
    "transcribe",
    "arrays stages model calibration conversion api",
    "evaluate verify archive serve export",
    "cli __init__ __main__",
]


def test_every_option_is_documented():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    assert [option.name for option in fields(Options) if f"`{option.name}`" not in page] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_imports_follow_the_layers():
    height = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
    upward = []
    for file in (ROOT / "src/whisperjet").rglob("*.py"):
        own = file.relative_to(ROOT / "src/whisperjet").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("whisperjet"):
                names = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(file.name, name) for name in names if height.get(name, 0) > height[own]]
    assert upward == []
