"""What everyday problems cost in imports, compilation and time. `--help` lists the parts."""

import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from problems import best_time, make_data, simulate
from running import has_r_package, numbers_from, run_parts

import ebjax as eb
from ebjax._numerics.executor import MOST_ROWS

ANALYSIS = """
import numpy as np
import ebjax as eb
from ebjax.families import *

data = eb.%(kind)sData(*np.load(%(path)r))
eb.fit(data, %(family)s).summary(data)
"""

GRADIENT = """
import time
import jax, numpy as np
import ebjax as eb
from ebjax.families import *

def loss(x, se):
    data = eb.NormalData(x, se)
    return (eb.fit(data, %(family)s).posterior(data).mean() ** 2).sum()

start = time.perf_counter()
jax.jit(jax.grad(loss)).lower(*np.load(%(path)r).astype("float32")).compile()
print(time.perf_counter() - start)
"""

CASES = {
    "normal": ["None", "Normal()", "PointNormal(loc=0)", "PointLaplace(loc=0)", "NPMLE()"],
    "poisson": ["None", "Gamma()"],
    "binomial": ["None", "Beta()"],
    "variance": ["None", "ScaledInvChi2()"],
    "student": ["None"],
}
CASES["normal"] += ["ScaleMixture(loc=0)", "Unimodal(loc=0)"]
EBNM = {
    "normal": "Normal(loc=0)",
    "point_normal": "PointNormal(loc=0)",
    "point_laplace": "PointLaplace(loc=0)",
    "point_exponential": "PointExponential(loc=0)",
    "normal_scale_mixture": "ScaleMixture(loc=0)",
    "unimodal": "Unimodal(loc=0)",
    "npmle": "NPMLE()",
}
SIZES = 1000, 20_000


def columns_of(model, n, options):
    columns = simulate("normal" if model == "student" else model, "sparse", n, options.seed)
    return [*columns, np.full(n, 5.0)] if model == "student" else columns


def family_of(text):
    return eval(text, vars(eb.families))


def cases(options):
    for model, families in CASES.items():
        for family in families:
            name = f"{model} | {family.replace('None', 'default')}"
            if re.search(options.rows, name):
                yield name, model, family


def process_seconds(program, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", program], check=True)
        times.append(time.perf_counter() - start)
    return min(times)


def program_for(template, model, family, n, options, folder):
    path = str(Path(folder) / "columns.npy")
    np.save(path, columns_of(model, n, options))
    return template % {"kind": model.title(), "family": family, "path": path}


def process(options):
    """A new process that fits and returns `summary`: seconds, and the ratio to `import jax`."""
    floor = process_seconds("import jax", 5)
    print(f"Importing jax takes {floor:.2f} s.\n\n| Data | Family | N = 1,000 | 20,000 |")
    with tempfile.TemporaryDirectory() as folder:
        for name, model, family in cases(options):
            programs = (program_for(ANALYSIS, model, family, n, options, folder) for n in SIZES)
            times = [process_seconds(program, options.repeats) for program in programs]
            print("|", name, *(f"| {t:.2f} ({t / floor:.1f})" for t in times), "|", flush=True)


def moments(model, columns, family):
    data = make_data(model, columns)
    fit = eb.fit(data, family)
    post = fit.posterior(data)
    return fit.log_likelihood, post.mean(), post.sd()


def ebnm(options):
    """Warm fits with means and sds: ebnm's time over ours, and our log-likelihood less its."""
    if not has_r_package("ebnm"):
        return
    print("| Family | N = 1,000 | 20,000 |")
    script = Path(__file__).with_name("ebnm.R")
    for theirs, ours in EBNM.items():
        cells = []
        for n in SIZES:
            columns, family = columns_of("normal", n, options), family_of(ours)
            seconds, (total, *_) = best_time(partial(moments, "normal", columns, family), 7)
            with tempfile.NamedTemporaryFile() as file:
                np.array(columns).tofile(file.name)
                [(peer, reached)] = numbers_from("Rscript", script, theirs, file.name)
            cells.append(f"| {peer / seconds:.2g} ({1e3 * seconds:.0f} ms, {total - reached:+.2g})")
        print("|", ours, *cells, "|", flush=True)


def one_unit(options):
    """Milliseconds for the `summary` of one new unit, from a fit that has been saved and loaded."""
    data = make_data("normal", columns_of("normal", 1000, options))
    with tempfile.TemporaryDirectory() as folder:
        eb.save(path := Path(folder) / "fit.json", eb.fit(data))
        fit = eb.load(path)
    print(f"{1e3 * best_time(lambda: fit.summary(eb.NormalData([1.5], 1.0)), 200)[0]:.1f}")


def switch(options):
    """Warm time on NumPy at its largest size, over that on XLA with one more unit."""
    print("| Data | Family | Fit with means | `summary` |")
    for name, model, text in cases(options):
        if model == "student":
            continue
        times = []
        for n in MOST_ROWS, MOST_ROWS + 1:
            columns, family = columns_of(model, n, options), family_of(text)
            fitting = best_time(partial(moments, model, columns, family))[0]
            data = make_data(model, columns)
            times.append([fitting, best_time(partial(eb.fit(data, family).summary, data), 2)[0]])
        print("|", name, *(f"| {ratio:.1f}" for ratio in np.divide(*times)), "|", flush=True)


def gradients(options):
    """Seconds to trace and compile `jit(grad(...))` through a fit of 20,000 units."""
    with tempfile.TemporaryDirectory() as folder:
        for name, model, family in cases(options):
            if model == "normal":
                program = program_for(GRADIENT, model, family, SIZES[1], options, folder)
                [(seconds,)] = numbers_from(sys.executable, "-c", program)
                print(f"| {name} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, [process, ebnm, one_unit, switch, gradients], rows="", repeats=2)
