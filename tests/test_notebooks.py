"""The notebooks run, at small sizes, and find what their text says."""

import json
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"


def cells_of(path, kind):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == kind]


@pytest.fixture
def run(monkeypatch):
    """Runs a notebook with other values for the sizes in its first cell, and gives its names.

    It leaves out any cell that holds the text `without`.
    """
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", plt.close)

    def run(name, without=None, **sizes):
        first, *rest = ("".join(c["source"]) for c in cells_of(FOLDER / f"{name}.ipynb", "code"))
        scope = {}
        exec(first, scope)
        assert set(sizes) <= set(scope)
        scope |= sizes
        for number, source in enumerate(rest, 2):
            if without is None or without not in source:
                exec(compile(source, f"{name}, cell {number}", "exec"), scope)
        return scope

    return run


@pytest.mark.parametrize("units", ["1200", pytest.param("1_000_000", marks=pytest.mark.thorough)])
def test_quickstart_lowers_both_errors(capsys, units):
    source = (FOLDER / "quickstart.py").read_text("utf-8")
    assert source.count("1_000_000") == 1
    exec(source.replace("1_000_000", units), {})
    errors = re.findall(r"([\d.]+) before shrinkage, ([\d.]+) after", capsys.readouterr().out)
    assert len(errors) == 2
    assert all(float(after) < float(before) for before, after in errors)


@pytest.mark.thorough
def test_a_network_beats_the_npmle_on_held_out_units():
    scores = runpy.run_path(str(FOLDER / "network_prior.py"))["scores"]
    assert scores["network"][0] > scores["NPMLE"][0] + 0.1
    assert scores["network"][1] < 0.7 * scores["NPMLE"][1]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_stored_outputs_are_modest_and_links_lead_somewhere(path):
    outputs = [output for cell in cells_of(path, "code") for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
        assert len(json.dumps(output)) < 100_000
    text = "".join(line for cell in cells_of(path, "markdown") for line in cell["source"])
    for link in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (FOLDER / link).exists()


def test_fitted_priors_match_james_stein_and_robbins(run):
    found = run("1_james_stein_and_robbins", PEOPLE=4406)
    errors, rates = found["errors"], found["rates"]
    assert max(errors["James–Stein"], errors["normal prior"]) < 0.6 * errors["first 45 at-bats"]
    np.testing.assert_allclose(rates["NPMLE"][:3], rates["Robbins"][:3], rtol=0.02)
    assert rates["NPMLE"].is_monotonic_increasing
    assert not rates["Robbins"].is_monotonic_increasing
    assert found["comparison"]["family"][0] == "NPMLE"


def test_discovered_genes_are_large_and_significant(run):
    found = run("2_gene_expression", GENES=500)
    large = found["large"]
    assert 0 < large.sum() < found["signed"].sum()
    assert (abs(found["difference"][large]) > 0.5).all()
    assert (found["test"].p_value[large] < 0.05).all()


def test_shrunken_rates_predict_the_next_year(run):
    found = run("3_ranking_rates", without="top_probability", COUNTIES=500)
    (raw_error, error), (raw_top, top) = found["check"].to_numpy()
    assert error < raw_error
    assert top > raw_top


@pytest.mark.thorough
def test_chances_of_the_top_add_up_to_its_length(run):
    found = run("3_ranking_rates", COUNTIES=500)
    assert abs(found["table"]["in top"].sum() - found["TOP"]) < 0.1


def test_gradient_descent_through_a_fit_finds_the_slope(run):
    found = run("4_differentiable_pipeline", UNITS=1000, STEPS=6)
    np.testing.assert_allclose(found["gradient"], found["finite_difference"], rtol=0.02)
    assert abs(found["slope"] - found["true_slope"]) < 0.15
    assert found["errors"]["after training"] < 0.6 * found["errors"]["before training"]


def test_fits_in_memory_and_in_batches(run):
    found = run("5_ten_million_units", UNITS=1200, BATCHES=2, BATCH_UNITS=600)
    assert found["fit"].converged
    assert found["streamed"].converged
    assert found["streamed"].units == 1200
    assert found["error"] < 0.7 * found["raw_error"]
    assert found["sure"] > 0
