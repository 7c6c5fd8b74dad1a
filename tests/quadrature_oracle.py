"""Posteriors by brute force in extended precision, and random cases to try them on."""

import mpmath
import numpy as np

LONG = np.longdouble
NODES, WEIGHTS = np.polynomial.legendre.leggauss(12)
LADDER = 1.5 ** np.arange(-6, 60)


def lgamma(x):
    with mpmath.workdps(30):
        top = float(x)
        return LONG(str(mpmath.loggamma(mpmath.mpf(top) + float(x - top))))


def log_likelihood(model, row, theta):
    if model in ("normal", "laplace", "student"):
        z, df = (row[0] - theta) / row[1], row[-1]
        if model == "laplace":
            return -abs(z) - np.log(2 * row[1])
        if model == "normal" or df == np.inf:
            return -z * z / 2 - np.log(2 * np.pi * row[1] ** 2) / 2
        peak = lgamma((df + 1) / 2) - lgamma(df / 2) - np.log(np.pi * df * row[1] ** 2) / 2
        return peak - (df + 1) / 2 * np.log1p(z * z / df)
    k, n = row
    if model == "poisson":
        return k * np.log(theta * n) - theta * n - lgamma(k + 1)
    if model == "binomial":
        ways = lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)
        return ways + k * np.log(theta) + (n - k) * np.log1p(-theta)
    return n / 2 * (np.log(n * k / 2 / theta) - k / theta) - lgamma(n / 2) - np.log(k)


def coordinates(prior, fields):
    """s -> (θ, log density of s); θ -> s; the range of s; its centre and width."""
    a, b = fields[0], fields[-1]
    if prior == "normal":
        constant = np.log(2 * np.pi * b * b) / 2
        return lambda s: (s, -(((s - a) / b) ** 2) / 2 - constant), LONG, (-np.inf, np.inf), a, b
    if prior == "uniform":
        return lambda s: (s, 0 * s - np.log(b - a)), LONG, (a, b), a, b - a
    if prior == "half":
        ends = (a, np.inf) if b > 0 else (-np.inf, a)
        return lambda s: (s, (a - s) / b - np.log(abs(b))), LONG, ends, a, abs(b)
    k = b**-2
    if prior == "beta":
        p, q = k * a, k * fields[1]
        constant = lgamma(p + q) - lgamma(p) - lgamma(q)

        def beta(s):
            return 1 / (1 + np.exp(-s)), constant - p * np.logaddexp(0, -s) - q * np.logaddexp(0, s)

        width = min(np.sqrt(1 / p + 1 / q), 1)
        return beta, lambda t: np.log(t / (1 - t)), (-5e3, 5e3), np.log(p / q), width
    sign, constant = (1 if prior == "gamma" else -1), k * np.log(k) - k - lgamma(k)
    if k > 1e4:
        constant = np.log(k / (2 * np.pi)) / 2 - 1 / (12 * k)

    def gamma(s):
        return a * np.exp(s), constant + k * (sign * s - np.expm1(sign * s))

    return gamma, lambda t: np.log(t / a), (-5e3, 5e3), 0, min(b, 1)


def posterior(model, prior, fields, row, t=None):
    """The log marginal, mean, sd, and if `t` is given the two tails and the density there."""
    fields, row = np.array(fields, LONG), np.array(row, LONG)
    chart, inverse, ends, centre, width = coordinates(prior, fields)
    if model in ("poisson", "binomial"):
        peak, error = row[0] / row[1], np.sqrt(max(min(row[0], abs(row[1] - row[0])), 1)) / row[1]
    else:
        peak, error = row[0], row[0] / np.sqrt(row[1]) if model == "variance" else row[1]

    def joint(s):
        theta, height = chart(s)
        height = height + log_likelihood(model, row, theta)
        return theta, np.where(np.isfinite(height), height, -np.inf)

    def around(place, unit):
        return np.r_[place - unit * LADDER, place, place + unit * LADDER]

    def rule(edges):
        edges = np.unique(np.clip(edges[np.isfinite(edges)], *ends))
        half = np.diff(edges)[:, None] / 2
        return (edges[:-1, None] + half * (1 + NODES)).ravel(), (half * WEIGHTS).ravel()

    with np.errstate(all="ignore"):
        edges = np.r_[around(centre, width), inverse(around(peak, error / 8)), ends]
        if prior in ("uniform", "half"):
            edges = np.r_[edges, around(ends[0], width / 1e9), around(ends[1], width / 1e9)]
        for _ in range(3):
            s, _ = rule(edges)
            height = joint(s)[1]
            tops = 1 + np.flatnonzero((height[1:-1] > height[:-2]) & (height[1:-1] >= height[2:]))
            for i in {*tops[np.argsort(height[tops])[-2:]], np.argmax(height[1:-1]) + 1}:
                edges = np.r_[edges, around(s[i], (s[i + 1] - s[i - 1]) / 30)]
        if t is not None:
            cut = inverse(LONG(t))
            edges = np.r_[edges, around(cut, np.min(abs(s - cut)) / 1e3)]
        s, weights = rule(edges)
        theta, height = joint(s)
        top = height.max()
        weights = weights * np.exp(height - top)
        total, theta = weights.sum(), np.where(weights > 0, theta, 0)
        mean = weights @ theta / total
        result = [top + np.log(total), mean, np.sqrt(weights @ (theta - mean) ** 2 / total)]
        if t is not None:
            result += [weights[s < cut].sum() / total, weights[s > cut].sum() / total]
    return np.array(result, float)


def random_case(model, prior, rng, decades=6):
    """Widths in a ratio of up to 10**decades; a third of cases conflict by up to 300 widths."""

    def log_uniform(low, high):
        return 10 ** rng.uniform(low, high)

    ratio = log_uniform(-decades, decades) if rng.random() < 0.6 else log_uniform(-1, 1)
    z = rng.normal() if rng.random() < 2 / 3 else rng.choice([-1, 1]) * log_uniform(0, 2.5)
    counts = model in ("poisson", "binomial", "variance")
    if prior in ("gamma", "inverse"):
        spread = log_uniform(-6, -1) if rng.random() < 0.3 else log_uniform(-1, 0.65)
        fields = log_uniform(-2, 2), spread
        centre, sd = fields[0], fields[0] * spread
    elif prior == "beta":
        a, b = log_uniform(-1.3, 4), log_uniform(-1.3, 4)
        fields = a / (a + b), b / (a + b), (a + b) ** -0.5
        centre, sd = fields[0], np.sqrt(fields[0] * fields[1] / (a + b + 1))
    else:
        sd = log_uniform(-6, 0) / 2 if model == "binomial" else log_uniform(-2, 2)
        centre = rng.choice([0, rng.random() / 2 if model == "binomial" else sd * rng.random()])
        sign = 1 if counts or prior != "half" else rng.choice([-1, 1])
        fields = centre, centre + sd if prior == "uniform" else sign * sd
    if not counts:
        se = max(sd * ratio, 1e-7 * centre)
        # At most 300 standard errors outside the support.
        low, high = (
            coordinates(prior, fields)[2]
            if prior in ("normal", "uniform", "half")
            else (0, 1 if prior == "beta" else np.inf)
        )
        row = np.clip(centre + z * np.hypot(sd, se), low - abs(z) * se, high + abs(z) * se), se
        if model == "student":
            row += (
                rng.choice([log_uniform(0, 1.5), log_uniform(-0.3, 4), np.inf], p=[0.6, 0.3, 0.1]),
            )
        return fields, row
    size, theta = log_uniform(0, 2 if rng.random() < 0.5 else 8), abs(centre + z * sd)
    if model == "variance":
        return fields, (theta * np.exp(rng.normal() / np.sqrt(size)), size)
    if model == "poisson":
        exposure = size / 10 / (centre + sd)
        return fields, (rng.poisson(theta * exposure), exposure)
    return fields, (rng.binomial(round(size), min(theta, 1)), round(size))
