"""Distributions and fits as JSON values. A file can build only what these tables name.

The strings here are the format, and stay as they are when a class or a field is renamed.
"""

from typing import Any

import numpy as np

from .. import dist, families
from .._numerics.arrays import as_array
from .._numerics.pytree import Tree
from .._numerics.status import Status
from ..dist import Coefficients, Conditional, Distribution
from ..dist.adaptive import Trend
from ..dist.base import check_broadcast
from ..dist.conditional import Filling, Rule
from ..dist.conjugate import CONJUGATES
from ..dist.discrete import VectorDiscrete
from ..dist.predictive import Evidence
from ..families._base import Flags
from ..families._regression import LinearRule
from ..families.custom import _CustomRule, with_untrained
from ..families.location_scale import _Shifting
from ..fitting import Fit
from .custom import StoredRule, examples
from .values import (
    Node,
    read_array,
    read_value,
    typed,
    typed_tuple,
    write_array,
    write_tree,
    write_value,
)

# Each kind's class, and its arrays in the order of the constructor.
DISTRIBUTIONS: dict[str, tuple[type, tuple[str, ...]]] = {
    "point_mass": (dist.PointMass, ("loc",)),
    "discrete": (dist.Discrete, ("atoms", "weights")),
    "normal": (dist.Normal, ("loc", "scale")),
    "laplace": (dist.Laplace, ("loc", "scale")),
    "exponential": (dist.Exponential, ("loc", "scale")),
    "uniform": (dist.Uniform, ("low", "high")),
    "gamma": (dist.Gamma, ("shape", "rate", "point")),
    "beta": (dist.Beta, ("a", "b", "point")),
    "scaled_inv_chi2": (dist.ScaledInvChi2, ("df", "scale")),
    "multivariate_normal": (dist.MultivariateNormal, ("loc", "cov")),
    "multivariate_discrete": (VectorDiscrete, ("atoms", "weights")),
}
# The families whose parameters can be linear in covariates, and those parameters.
FAMILIES: dict[str, tuple[type, tuple[str, ...]]] = {
    "normal": (families.Normal, ("loc", "scale")),
    "gamma": (families.Gamma, ("mean", "shape")),
    "beta": (families.Beta, ("mean", "concentration")),
    "scaled_inv_chi2": (families.ScaledInvChi2, ("df", "scale")),
    "point_normal": (families.PointNormal, ("loc", "pi0", "scale")),
    "point_laplace": (families.PointLaplace, ("loc", "pi0", "scale")),
    "point_exponential": (families.PointExponential, ("loc", "pi0", "scale")),
}
# Records of arrays, each with a letter for the length of each axis.
# fmt: off
ARRAYS: dict[type, dict[str, str]] = {
    Trend: {"centre": "p", "below": "p", "above": "p", "spread": "p", "loc": "p", "scale": "p",
            "covariance": "pp", "origin": ""},
    Evidence: {"units": "", "noise": "", "slopes": "", "located": "", "scaled": "", "spiked": "",
               "centre": "p", "precision": "pp", "unknown": "p"},
    dist.NormalMixture: {"weights": "k", "locs": "kd", "covs": "kdd"},
}
# fmt: on
# The kinds of dtype that each can have, and its least value.
_FIT_NUMBERS = {
    "log_likelihood": ("f", -np.inf),
    "gap": ("f", 0),
    "converged": ("b", 0),
    "steps": ("iu", 0),
    "units": ("f", 5e-324),
    "noise": ("f", 0),
}
# In the records above, these are never negative.
_SIZES = "spread", "noise", "slopes", "located", "scaled", "spiked", "unknown"
_FIT_FLAGS = "boundary", "unidentified"
_BATCH = "it is a batch from vmap; save one at a time, as jax.tree.map(lambda a: a[i], batch)"


def write(value: Distribution | Fit) -> Node:
    if isinstance(value, Distribution):
        return _write_prior(value)
    if np.ndim(value.status):
        raise ValueError(_BATCH)
    value = value.detached()
    node: Node = {"kind": "fit", "family": value.family, "status": Status(int(value.status)).name}
    node |= {name: write_array(getattr(value, name)) for name in _FIT_NUMBERS}
    for name in _FIT_FLAGS:
        flags = getattr(value, name)
        node[name] = {"names": list(flags.names), "flagged": write_array(flags.mask)}
    return node | {
        "parameters": write_tree(value.parameters),
        "standard_errors": write_tree(value._errors),
        "prior": _write_prior(value.prior, value.parameters),
        "predictive": _write_prior(value._predictive, value.parameters),
    }


def from_version_1(node: Node) -> Node:
    """Its fits hold no predictive distribution and no standard errors. All else is unchanged."""
    return node | {"predictive": None, "standard_errors": None} if node["kind"] == "fit" else node


def read(node: Node) -> Distribution | Fit:
    if node["kind"] != "fit":
        return _read_prior(node)
    fields = {name: read_array(node, name, 0) for name in _FIT_NUMBERS}
    for name, (kinds, least) in _FIT_NUMBERS.items():
        value = np.asarray(fields[name])
        if (
            value.dtype.kind not in kinds
            or value < least
            or (name == "units" and not value < np.inf)
        ):
            raise ValueError(f"{name} is {value}, which no fit gives")
    for name in _FIT_FLAGS:
        names, mask = typed_tuple(node[name], "names", str), read_array(node[name], "flagged", 1)
        if len(names) != len(mask) or mask.dtype != bool:
            raise ValueError(
                f"{name} has {len(mask)} flags of type {mask.dtype} for {len(names)} names"
            )
        fields[name] = Flags(names=names, mask=mask)
    if node["status"] not in Status.__members__:
        raise ValueError(f"status is the unknown {node['status']!r:.40}")
    if node["status"] == "OK" and not fields["converged"]:
        raise ValueError("status is OK for a fit that has not converged")
    return Fit(
        prior=_read_prior(node["prior"]),
        parameters=read_value(node["parameters"], "parameters"),
        _predictive=_read_optional(node["predictive"]),
        _errors=read_value(node["standard_errors"], "standard_errors"),
        status=Status[node["status"]],
        family=typed(node, "family", str),
        **fields,
    )


def _kind_of(value: Any, table: dict[str, tuple[type, tuple[str, ...]]]) -> str:
    for kind, (known, _) in table.items():
        if type(value) is known:
            return kind
    raise ValueError(f"the format has no kind for {type(value).__name__}")


def _entry(table: dict[str, Any], kind: str) -> Any:
    if kind not in table:
        raise ValueError(f"{kind!r:.40} is not a known kind")
    return table[kind]


def _write_prior(prior: Any, parameters: Tree = None) -> Any:
    if prior is None:
        return None
    if type(prior) is dist.Trended:
        arrays = {name: write_value(getattr(prior, name)) for name in ("covariates", "se")}
        arrays |= {"trend": _write_arrays(prior.trend), "base": _write_prior(prior.base)}
        return {"kind": "trended", "conjugate": prior.conjugate.name} | arrays
    if type(prior) is dist.Predictive:
        return {
            "kind": "predictive",
            "prior": _write_prior(prior.prior, parameters),
            "adaptive": _write_prior(prior.adaptive),
            "share": write_array(prior.share),
            "conjugate": prior.conjugate and prior.conjugate.name,
            "evidence": _write_arrays(prior.evidence),
            "leverage": write_array(prior.leverage),
        }
    if type(prior) is dist.NormalMixture:
        return {"kind": "normal_mixture"} | _write_arrays(prior)
    if type(prior) is Conditional:
        if prior.centre.ndim > 1:
            raise ValueError(_BATCH)
        return {
            "kind": "conditional",
            "covariates": None if prior.names is None else list(prior.names),
            "used": list(prior.used),
            "centre": write_array(prior.centre),
            "model": _write_rule(prior, parameters),
        }
    if type(prior) is dist.Mixture:
        parts: Any = prior.components
        parts = list(map(_write_prior, parts)) if type(parts) is tuple else _write_prior(parts)
        return {"kind": "mixture", "weights": write_array(prior.weights), "components": parts}
    if type(prior) is dist.Shifted:
        return {"kind": "shifted"} | _write_shift(prior)
    kind = _kind_of(prior, DISTRIBUTIONS)
    return {"kind": kind} | {n: write_value(getattr(prior, n)) for n in DISTRIBUTIONS[kind][1]}


def _read_prior(node: Node) -> Distribution:
    if node["kind"] == "conditional":
        return _read_conditional(node)
    prior = _read_unconditional(node)
    prior._units()
    prior._raise_if_invalid()
    return prior


def _read_optional(node: Node | None) -> Distribution | None:
    return None if node is None else _read_prior(node)


def _write_arrays(record: Any) -> Node:
    return {name: write_array(getattr(record, name)) for name in ARRAYS[type(record)]}


def _read_arrays(node: Node, kind: Any) -> Any:
    arrays: list[Any] = []
    lengths: dict[str, int] = {}
    for name, axes in ARRAYS[kind].items():
        arrays.append(read_array(node, name, len(axes)))
        if name in _SIZES and (arrays[-1] < 0).any():
            raise ValueError(f"{name} is negative")
        for axis, length in zip(axes, arrays[-1].shape, strict=True):
            if lengths.setdefault(axis, length) != length or not np.isfinite(arrays[-1]).all():
                raise ValueError(f"{name} is not finite, or has the wrong shape {arrays[-1].shape}")
    return kind._unchecked(*arrays)


def _read_unconditional(node: Node) -> Distribution:
    if node["kind"] == "trended":
        base, trend = _read_prior(node["base"]), _read_arrays(node["trend"], Trend)
        if type(getattr(base, "components", None)) is not dist.Normal or not len(trend.centre):
            raise ValueError("base is not a mixture of normals, or trend is empty")
        own = (None if node[n] is None else read_array(node, n) for n in ("covariates", "se"))
        return dist.Trended._unchecked(_entry(CONJUGATES, node["conjugate"]), base, trend, *own)
    if node["kind"] == "predictive":
        if node["prior"] is None and node["adaptive"] is None:
            raise ValueError("predictive has neither prior nor adaptive")
        return dist.Predictive._unchecked(
            _read_optional(node["prior"]),
            _read_optional(node["adaptive"]),
            read_array(node, "share", 0),
            None if node["conjugate"] is None else _entry(CONJUGATES, node["conjugate"]),
            _read_arrays(node["evidence"], Evidence),
            read_array(node, "leverage"),
        )
    if node["kind"] == "normal_mixture":
        return _read_arrays(node, dist.NormalMixture)
    if node["kind"] == "mixture":
        parts = node["components"]
        parts = list(map(_read_prior, parts)) if type(parts) is list else _read_unconditional(parts)
        return dist.Mixture(read_array(node, "weights"), parts)
    if node["kind"] == "shifted":
        loc = None if node["loc"] is None else read_array(node, "loc")
        return dist.Shifted(_read_prior(node["base"]), loc, read_array(node, "scale"))
    kind, names = _entry(DISTRIBUTIONS, node["kind"])
    arrays = {n: read_array(node, n) for n in names if n != "point" or node[n] is not None}
    if kind is VectorDiscrete:
        atoms, weights = read_array(node, "atoms", 2), arrays["weights"]
        if weights.shape != atoms.shape[:1] or not atoms.size:
            raise ValueError(f"atoms has shape {atoms.shape} and weights has shape {weights.shape}")
        return VectorDiscrete._unchecked(as_array("atoms", atoms), as_array("weights", weights))
    if "point" not in arrays:
        return kind(*arrays.values())
    # No constructor takes the point to which a fitted gamma or beta may have collapsed.
    check_broadcast({name: array.shape for name, array in arrays.items()})
    return kind._unchecked(*(as_array(name, array) for name, array in arrays.items()))


def _write_shift(shift: Any) -> Node:
    loc, scale = write_value(shift.loc), write_value(shift.scale)
    return {"loc": loc, "scale": scale, "base": _write_prior(shift.base)}


def _write_rule(prior: Conditional, parameters: Tree) -> Node:
    rule = prior.rule
    if type(rule) is Filling:
        return {"kind": "filling", "prior": _write_prior(rule.template, parameters)}
    if type(rule) is _Shifting:
        return {"kind": "location_scale"} | _write_shift(rule)
    if type(rule) is _CustomRule:
        covariates, values = examples(prior)
        return {
            "kind": "custom",
            "params": write_tree(with_untrained(rule.params, parameters)),
            "example_covariates": write_array(covariates),
            "example_values": write_array(values),
        }
    assert type(rule) is LinearRule
    return {
        "kind": "linear",
        "family": _kind_of(rule.family, FAMILIES),
        "reml": getattr(rule.family, "reml", False),
        "parameters": write_value(rule.values),
    }


def _read_conditional(node: Node) -> Conditional:
    centre, used = read_array(node, "centre", 1), typed_tuple(node, "used", int)
    names = None if node["covariates"] is None else typed_tuple(node, "covariates", str)
    if not np.isfinite(np.asarray(centre)).all():
        raise ValueError("centre is not finite")
    if not set(used) <= set(range(len(centre))) or (names and len(set(names)) != len(centre)):
        raise ValueError(f"covariates or used does not suit a centre of length {len(centre)}")
    rule = _read_rule(node["model"], used, len(centre))
    prior = Conditional._unchecked(rule, centre, names, used)
    inner = getattr(getattr(rule, "template", None), "prior", prior)
    if not isinstance(getattr(inner, "rule", None), StoredRule):
        prior.given(np.asarray(centre)[None])._raise_if_invalid()
    return prior


def _read_rule(node: Node, used: tuple[int, ...], width: int) -> Rule:
    if node["kind"] == "filling":
        template: Any = _read_prior(node["prior"])
        trended = isinstance(template, dist.Trended)
        if (len(template.trend.centre) - 1 if trended else len(template.evidence.centre)) != width:
            raise ValueError(f"prior does not take {width} covariates")
        return Filling._unchecked(template)
    if node["kind"] == "custom":
        covariates = read_array(node, "example_covariates", 2)
        if covariates.shape[1] != width:
            raise ValueError(f"example_covariates has shape {covariates.shape}")
        params, values = read_value(node["params"], "params"), read_array(node, "example_values", 1)
        return StoredRule(params=params, covariates=covariates, values=values)
    if node["kind"] == "location_scale":
        loc, scale = (read_value(node[name], name) for name in ("loc", "scale"))
        _check_parameters({"scale": scale} | ({} if loc is None else {"loc": loc}), used)
        base = _read_prior(node["base"])
        if isinstance(base, Conditional) or base._units() is not None:
            raise ValueError("base is not one prior for all units")
        return _Shifting(base=base, loc=loc, scale=scale)
    if node["kind"] != "linear":
        raise ValueError(f"{node['kind']!r:.40} is not a known kind")
    kind, names = _entry(FAMILIES, node["family"])
    values = read_value(node["parameters"], "parameters")
    if type(values) is not dict or set(values) != set(names):
        raise ValueError(f"parameters must be {', '.join(names)}")
    _check_parameters(values, used)
    options = {"reml": True} if typed(node, "reml", bool) else {}
    return LinearRule(family=kind(**dict.fromkeys(names), **options), values=values)


def _check_parameters(values: dict[str, Any], used: tuple[int, ...]) -> None:
    for name, value in values.items():
        if isinstance(value, Coefficients):
            if not set(value.columns) <= set(used):
                raise ValueError(f"{name} has columns {value.columns}, beyond the used {used}")
        elif getattr(value, "shape", None) != () or not (name == "loc" or float(value) >= 0):
            raise ValueError(f"{name} is neither coefficients nor one valid number")
