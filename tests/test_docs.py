"""The code in the README, the manual, the docstrings and the notebooks runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import ebjax

ROOT = Path(__file__).parents[1]
PAGES = "interface", "families", "covariates", "derivatives"


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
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


def test_a_network_beats_the_npmle_on_held_out_units():
    scores = runpy.run_path(str(ROOT / "notebooks" / "network_prior.py"))["scores"]
    assert scores["network"][0] > scores["NPMLE"][0] + 0.1
    assert scores["network"][1] < 0.7 * scores["NPMLE"][1]


def test_gradient_descent_through_a_fit_finds_the_slope():
    found = runpy.run_path(str(ROOT / "notebooks" / "learn_through_a_fit.py"))
    assert abs(found["slope"] - found["true_slope"]) < 0.15
