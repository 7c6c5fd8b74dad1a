"""The code in the README, the manual and the docstrings runs."""

import doctest
import functools
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import ebjax

ROOT = Path(__file__).parents[1]
PAGES = sorted(page.stem for page in ROOT.glob("docs/*.md") if b"```python" in page.read_bytes())


@functools.cache
def run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    scope = {}
    exec("\n".join(blocks), scope)
    return scope


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_pages(page):
    fits = [value for value in run(page).values() if isinstance(value, ebjax.Fit)]
    assert fits and all(fit.converged.all() for fit in fits)


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(ebjax.__path__, "ebjax.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
