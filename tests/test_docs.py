"""The code in the README, the manual and the docstrings runs."""

import doctest
import functools
import importlib
import pkgutil
import re
from pathlib import Path

import numpy as np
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


@pytest.mark.thorough
def test_the_manuals_own_model_serves_decisions():
    rng = np.random.default_rng(0)
    rates = rng.choice([1.0, 5.0], 60)
    data = run("docs/extending.md")["WaitingData"](rng.gamma(10, 1 / rates), 10)
    fit = ebjax.fit(data, ebjax.families.NPMLE())
    assert np.mean(fit.select(data, above=2.0, fdr=0.05) == (rates > 2)) > 0.9
    assert ebjax.expected_ranks(fit.prior, data)[rates > 2].mean() < (rates > 2).sum() * 0.6


def test_docstrings():
    names = [module.name for module in pkgutil.walk_packages(ebjax.__path__, "ebjax.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
