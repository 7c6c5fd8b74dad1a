"""Other packages' answers on real data, where a copy of them lies beside the checkout."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import make_data

import ebjax as eb

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"


def answers(pattern):
    return pytest.mark.parametrize(
        "path",
        sorted(REFERENCE.glob(f"answers/{pattern}.json")),
        ids=lambda p: getattr(p, "stem", ""),
    )


def load(path):
    answer = json.loads(path.read_text())
    table = pd.read_csv(REFERENCE / "data" / f"{answer['dataset']}.csv")
    roles = dict(answer["likelihood"])
    model = roles.pop("family").replace("scaled_chi2", "variance")
    weights = table[roles.pop("weight")] if "weight" in roles else None
    return answer, make_data(model, *(table[name] for name in roles.values()), weights=weights)


@answers("*npmle_grid")
def test_maximum_on_the_stored_grid(path):
    answer, data = load(path)
    fit = eb.fit(data, eb.families.NPMLE(answer["prior"]["grid"]))
    assert fit.converged
    assert abs(fit.log_likelihood - answer["loglik"]) < 1e-4


@answers("*.npmle")
def test_default_grid_nears_free_atoms(path):
    answer, data = load(path)
    assert -1e-4 < answer["loglik"] - eb.fit(data).log_likelihood < 0.1


@answers("*npmle_grid")
def test_posterior_under_the_stored_prior(path):
    answer, data = load(path)
    prior = eb.dist.Discrete(answer["prior"]["grid"], answer["prior"]["weights"])
    counts = 1 if data.weights is None else data.weights
    assert abs(np.sum(counts * eb.marginal_log_prob(prior, data)) - answer["loglik"]) < 1e-6
    post = eb.posterior(prior, data)
    assert_allclose(post.mean()[answer["index"]], answer["posterior"]["mean"], atol=1e-6)
    assert_allclose(post.sd()[answer["index"]], answer["posterior"]["sd"], atol=1e-6)
