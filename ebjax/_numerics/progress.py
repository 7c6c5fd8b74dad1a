"""The progress bar of an eager fit."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

_BAR: contextvars.ContextVar[Any] = contextvars.ContextVar("bar", default=None)
_DELAY_SECONDS = 2.0


@contextlib.contextmanager
def shown(progress: bool | None) -> Iterator[None]:
    """Show a bar always (True), never (False), or on a terminal once a fit proves long (None)."""
    stream = sys.stderr
    if stream is None or getattr(stream, "closed", False):
        progress = False
    if not (hasattr(stream, "isatty") and stream.isatty() if progress is None else progress):
        yield
        return
    from tqdm import tqdm

    delay = 0.0 if progress else _DELAY_SECONDS
    with tqdm(desc="ebjax", unit=" rows", unit_scale=True, delay=delay, leave=False) as bar:
        token = _BAR.set(None if bar.disable else bar)
        try:
            yield
        finally:
            _BAR.reset(token)


def begin(stage: str, rows: int | None = None) -> None:
    """Start a stage that will read `rows` rows, if that is known."""
    if (bar := _BAR.get()) is not None:
        bar.total, bar.n, bar.last_print_n = rows, 0, 0
        bar.set_description(f"ebjax: {stage}", refresh=not bar.delay)


def advance(rows: int) -> None:
    if (bar := _BAR.get()) is not None:
        bar.update(rows)


def report_gap(gap: float) -> None:
    if (bar := _BAR.get()) is not None:
        bar.set_postfix_str(f"gap per unit {gap:.1e}", refresh=False)
