"""One BLAS thread for the solvers' small products.

Further threads gain little on them, and spin while they wait for a core on a busy machine.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

# The setting is process-wide. A second thread would note the first's limit, and restore that.
_LIMITING = threading.Lock()


@functools.lru_cache(maxsize=1)
def _libraries(imported_modules: int) -> ThreadpoolController:
    """The search takes milliseconds, and only an import can load another library."""
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if _LIMITING.acquire(blocking=False):
            undo.callback(_LIMITING.release)
            undo.enter_context(_libraries(len(sys.modules)).limit(limits=1))
        yield
