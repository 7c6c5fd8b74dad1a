"""Fit npeb to the data in an .npz file. Prints its seconds and total log-likelihood."""

import contextlib
import sys
import time

import numpy as np

with contextlib.redirect_stdout(sys.stderr):
    import npeb

    arrays = np.load(sys.argv[1])
    x, precision = arrays["x"], np.linalg.inv(arrays["cov"])
    model = npeb.GLMixture()
    start = time.perf_counter()
    model.fit(x, precision, row_condition=True, score_every=10, solver_path=[sys.argv[2]])
    seconds = time.perf_counter() - start
print(seconds, model.score(x, precision) * len(x))
