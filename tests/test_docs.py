"""The code in the README, the manual, the docstrings and the quickstart runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import ebjax

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/interface.md"])
def test_pages(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    scope = {}
    exec("\n".join(blocks), scope)
    assert scope["fit"].converged


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(ebjax.__path__, "ebjax.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_quickstart_lowers_both_errors(capsys):
    runpy.run_path(str(ROOT / "notebooks" / "quickstart.py"))
    errors = re.findall(r"([\d.]+) before shrinkage, ([\d.]+) after", capsys.readouterr().out)
    assert len(errors) == 2
    assert all(float(after) < float(before) for before, after in errors)
