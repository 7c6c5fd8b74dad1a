"""Imports point one way, and optional parts stay out of a plain import."""

import ast
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import ebjax

LAYERS = ["_numerics", "_passes", "_special", "dist", "data", "_reduction", "bayes", "solvers"]
LAYERS += [
    "families",
    "decisions",
    "describing",
    "fitting",
    "extend",
    "classical",
    "comparing",
    "storage",
    "plot",
]


def test_each_layer_imports_only_earlier_ones():
    root = Path(ebjax.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and parts[0] in LAYERS:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                for name in names:
                    assert LAYERS.index(name.split(".")[0]) <= LAYERS.index(parts[0]), (path, name)


def test_optional_parts_load_on_first_use():
    program = "import sys, ebjax; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "ebjax.fitting" in loaded
    assert not loaded & {"matplotlib", "optax", "tqdm", "ebjax.plot", "ebjax.storage"}


def test_the_linter_sees_every_file():
    root = Path(__file__).parents[1]
    pytest.importorskip("ruff")
    listed = subprocess.check_output(
        [sys.executable, "-m", "ruff", "check", "--show-files"], cwd=root, text=True
    )
    folders = "ebjax", "tests", "benchmarks", "notebooks"
    files = {str(path) for name in folders for path in (root / name).rglob("*.py")}
    assert files and files <= set(listed.splitlines())


def test_a_deprecation_warning_fails_a_test():
    with pytest.raises(DeprecationWarning):
        warnings.warn("old", DeprecationWarning, stacklevel=1)
