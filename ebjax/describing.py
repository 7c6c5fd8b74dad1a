"""A fit as text for a reader."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ._numerics.status import Status
from .decisions.predictive import has_free_weights
from .dist import Coefficients

Line = tuple[str, str]

_MOST_PARAMETERS = 24
_CENTRES = {"normal": "centre", "beta": "logit of the mean"}
_SHAPES = {
    "conjugate": "one plain bump",
    "peak at 0": "a peak at 0 with tails",
    "skewed peak": "a peak with one long tail",
    "peak": "a peak with tails",
    "clusters": "separate clusters",
    "narrow bumps": "several narrow bumps",
    "wide bumps": "several wide bumps",
}


def _entries(name: str, value: Any) -> Iterator[Line]:
    if isinstance(value, dict | Coefficients):
        for key, entry in value.items():
            yield from _entries(f"{name}[{key}]" if name else str(key), entry)
    elif isinstance(value, list | tuple):
        yield from _entries(name, dict(enumerate(value)))
    elif not isinstance(value, float | int | np.ndarray | np.generic | jax.Array):
        yield name or "parameters", type(value).__name__
    elif np.size(value) > 6:
        yield name or "parameters", f"{np.size(value):,} values"
    else:
        yield name or "parameters", ", ".join(f"{entry:.6g}" for entry in np.ravel(value).tolist())


def _parameters(fit: Any) -> list[Line]:
    notes = dict.fromkeys(fit.boundary, " (on its boundary)")
    notes |= dict.fromkeys(fit.unidentified, " (not identified)")
    lines = _few(
        [(name, text + notes.get(name, "")) for name, text in _entries("", fit.parameters)]
    )
    weights = np.asarray(getattr(fit.prior, "weights", ()))
    if weights.ndim == 1 and len(weights) > 2:
        parts = "atoms" if hasattr(fit.prior, "atoms") else "components"
        lines.append(("support", f"{np.count_nonzero(weights)} of {len(weights)} {parts}"))
    return [*lines, ("summaries", _reliance(fit))]


def _few(lines: list[Line]) -> list[Line]:
    excess = len(lines) - _MOST_PARAMETERS
    return lines if excess <= 0 else [*lines[:_MOST_PARAMETERS], ("...", f"{excess} more")]


def _reliance(fit: Any) -> str:
    if fit._lacks_data:
        return "intervals only, since the family was not checked on its data"
    try:
        predictive = fit.predictive
    except ValueError as error:
        return f"none, since {error}"
    predictive = getattr(getattr(predictive, "rule", None), "template", predictive)
    share = float(getattr(predictive, "share", 0.0))
    if share < 0.005:
        return "from this family, with its uncertainty"
    cause = (
        "estimated weights are uncertain"
        if has_free_weights(fit)
        else "the data reject this family"
    )
    return f"{share:.0%} from the adaptive prior, since {cause}" + " in part" * (
        share < 0.95 and not has_free_weights(fit)
    )


def _findings(fit: Any) -> list[Line]:
    """Of the adaptive prior."""
    prior: Any = fit.prior
    found = fit.parameters
    prior = prior.given(prior.centre[None]) if hasattr(prior, "given") else prior
    typical = ", for a typical unit" * hasattr(prior, "trend")
    kind = prior.conjugate.name if typical else "normal"
    centre, prior = _CENTRES.get(kind, "log of the mean"), prior._without_se_trend()
    low, middle, high = (np.asarray(prior.quantile(q)).item() for q in (0.05, 0.5, 0.95))
    shares = sorted(found["shares"].items(), key=lambda item: -float(item[1]))
    shapes = [f"{_SHAPES[name]} ({float(share):.0%})" for name, share in shares if share >= 0.1]
    trends = []
    for name in found["loc"]:
        loc, scale = float(found["loc"][name]), float(found["scale"][name])
        effects = [f"moves the {centre} by {loc:+.3g}"] * (loc != 0)
        effects += [f"multiplies the spread by {np.exp(min(scale, 700)):.3g}"] * (scale != 0)
        trends += [("trend", f"one more of {name} {' and '.join(effects)}")] * bool(effects)
    features = "the standard error" + " or the covariates" * (len(found["loc"]) > 1)
    return [
        (
            "θ",
            f"half are below {middle:.3g}, and 90% lie between {low:.3g} and {high:.3g}{typical}",
        ),
        ("shape", ", or ".join(shapes)),
        *(_few(trends) or [("trend", f"no evidence that θ depends on {features}")]),
    ]


def described(fit: Any) -> str:
    lines = []
    if np.isfinite(fit.log_likelihood) or fit.family != "Adaptive":
        lines = _findings(fit) if fit.family == "Adaptive" else _parameters(fit)
    status = Status(int(fit.status))
    lines += [
        ("log-likelihood", f"{float(fit.log_likelihood):,.4f}"),
        ("gap", f"{float(fit.gap):.2g} after {int(fit.steps)} steps"),
        ("status", f"{status.name}: {status.message}"),
    ]
    width = max(len(name) for name, _ in lines)
    title = f"{fit.family} prior, fitted to {float(fit.units):,.10g} units"
    return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in lines)])
