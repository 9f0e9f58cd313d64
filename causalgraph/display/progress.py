"""Progress of long work, shown only to a person: on a terminal or in a notebook."""

import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from causalgraph.parallel import one_blas_thread

T = TypeVar("T")

DELAY = 1.0  # seconds before anything is shown

_passes: ContextVar[list[int] | None] = ContextVar("passes", default=None)


def progress(steps: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """The same steps, with a bar once they take over a second."""
    return _bar(steps, desc=label, total=total, delay=DELAY) if _is_watched() else steps


@contextmanager
def working(label: str) -> Iterator[None]:
    """The setting of every public call that may take long: BLAS on one thread, and a clock."""
    is_shown = _passes.get() is None and _is_watched()
    with one_blas_thread(), _clock(label) if is_shown else nullcontext():
        yield


@contextmanager
def _clock(label: str) -> Iterator[None]:
    """Show the seconds and the passes over the rows so far, for work of unknown length."""
    passes, is_done, start = [0], threading.Event(), time.monotonic()

    def status() -> str:
        counted = f", {passes[0]:,} passes over rows" if passes[0] > 1 else ""
        return f"{label}: {time.monotonic() - start:.0f} s{counted}"

    def show() -> None:
        if not is_done.wait(DELAY):
            with _bar(desc=status(), bar_format="{desc}") as line:
                while not is_done.wait(DELAY / 4):
                    line.set_description_str(status())
                line.clear()  # below another bar, closing alone leaves the cursor in mid-line

    token = _passes.set(passes)
    (clock := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        _passes.reset(token)
        is_done.set()
        clock.join()


def count_pass() -> None:
    """Tell `working` of one more pass."""
    if passes := _passes.get():
        passes[0] += 1


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def _bar(steps: Any = None, **options: Any) -> Any:
    from tqdm.auto import tqdm

    # tqdm draws nothing on a terminal that reports no size; this call then gives the usual one.
    columns, rows = (None, None) if "ipykernel" in sys.modules else shutil.get_terminal_size()
    return tqdm(steps, leave=False, ncols=columns, nrows=rows, **options)
