"""Priors of `families.Custom`, whose function and container types no file holds."""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Tree
from ..dist import Conditional, Predictive
from ..dist.conditional import Filling, Rule
from ..families.custom import _CustomRule, _trainable, traced_prior
from ..fitting import Fit
from .values import Leaves

_PASS_PARAMS = "pass params=, a pytree like that of the family"


class StoredRule(Rule):
    """The parameters, and what the function gave for some covariates."""

    params: Tree
    covariates: Array
    values: Array


def examples(prior: Conditional) -> tuple[Array, Array]:
    """Some covariates, and the parameters of their priors, by which to recognise the function."""
    centre = np.asarray(prior.centre, np.float64)
    steps = np.outer([0, 1, -1], np.linspace(0.25, 0.5, len(centre)))
    covariates = centre + steps * np.maximum(abs(centre), 1)
    return covariates, _values_at(prior.rule, covariates)


def _values_at(rule: Rule, covariates: Array) -> Array:
    leaves = jax.tree.leaves(in_float64(_CustomRule.__call__, rule, covariates, like=None))
    return np.concatenate([leaf.ravel() for leaf in leaves])


class CustomPrior(NamedTuple):
    """What the caller of `load` supplies."""

    make_prior: Any
    template: Tree

    def restored(self, stored: Any) -> Any:
        if isinstance(stored, Fit):
            parameters, errors = (
                stored.parameters,
                getattr(stored._errors, "by_path", stored._errors),
            )
            if isinstance(parameters, Leaves):
                known = self.template is not None
                parameters = self._filled(parameters) if known else parameters.by_path
            priors = {
                name: self.restored(getattr(stored, name)) for name in ("prior", "_predictive")
            }
            return stored._replace(**priors, parameters=parameters, _errors=errors)
        if isinstance(stored, Predictive):
            return stored._replace(prior=self.restored(stored.prior))
        rule = getattr(stored, "rule", None)
        if isinstance(rule, Filling):
            return stored._replace(rule=Filling._unchecked(self.restored(rule.template)))
        if isinstance(rule, StoredRule):
            return stored._replace(rule=self._rule(rule, stored.centre))
        return stored

    def _filled(self, stored: Tree) -> Tree:
        """The template with the stored leaves in place of its own."""
        if self.template is None:
            if isinstance(stored, Leaves):
                raise ValueError(f"the stored parameters were of your own types; {_PASS_PARAMS}")
            return stored
        keystr = jax.tree_util.keystr
        values = {keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(stored)}
        values = dict(stored.by_path) if isinstance(stored, Leaves) else values
        estimated = {
            keystr(path) for path, _ in jax.tree.leaves_with_path(_trainable(self.template))
        }
        lacking = estimated - set(values)
        filled = jax.tree.map_with_path(lambda at, own: values.pop(keystr(at), own), self.template)
        if values or lacking:
            raise ValueError(
                f"params and the stored parameters differ at {min([*values, *lacking])}"
            )
        return filled

    def _rule(self, stored: StoredRule, centre: Array) -> Rule:
        if not callable(self.make_prior):
            raise ValueError(
                "make_prior: this prior is from families.Custom with covariates, and no code is "
                "stored; pass its function, as load(path, make_prior=...)"
            )
        params = self._filled(stored.params)
        trained = _trainable(params)
        mismatch = (
            "make_prior does not give the prior that was saved; pass the function that was fitted, "
            f"and if some of its parameters were not estimated, {_PASS_PARAMS}"
        )
        try:
            closure = traced_prior(self.make_prior, params, centre)
        except Exception as error:
            raise ValueError(f"{mismatch} (it raised {error!r})") from error
        # A fit gives the arrays that the function closes over the float type of its results.
        closure = jax.tree.map(lambda constant: constant.astype(centre.dtype), closure)
        rule = _CustomRule(make_prior=closure, params=trained)
        values, expected = _values_at(rule, stored.covariates), stored.values
        # Another processor or version of JAX may round differently.
        slack = 1e-9 * abs(expected).max(where=np.isfinite(expected), initial=0)
        if values.shape != expected.shape or not np.allclose(values, expected, 1e-6, slack, True):
            raise ValueError(mismatch)
        return rule
