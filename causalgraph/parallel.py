"""Work on several cores, with results that do not depend on their number.

NumPy leaves Python's lock while it computes, so threads serve. They pay only where a call spends
its time in long array operations, and `np.dot` is one, while `@` with a small result is not.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

LEAST_ROWS = 16_384  # on shorter arrays, threads spend their time handing over Python's lock
_MOST_THREADS = 8  # more would only wait for that lock

_is_worker: ContextVar[bool] = ContextVar("is_worker", default=False)
_limiting = threading.RLock()
_found: list[int] = []  # how many threads BLAS had, while `one_blas_thread` limits it

if TYPE_CHECKING or sys.version_info >= (3, 12):
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that Python 3.11 shares among all instances, which can deadlock."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            # This replaces what an override's call of `super()` has just stored.
            vars(instance)[self.attrname] = value = self.func(instance)
            return value


def threads() -> int:
    """How many threads to use: `OMP_NUM_THREADS`, or else one for each core that BLAS may use."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(int(asked), 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with _limiting:
        allowed = next(iter(_found), 0) or _blas_threads()
    return min(cores or 1, allowed, _MOST_THREADS)


def in_parallel(
    function: Callable[[T], R], items: Iterable[T], rows: float = LEAST_ROWS
) -> Iterator[R]:
    """`map(function, items)` on several threads, if each call works on arrays of enough `rows`.

    Results and errors come in the items' order. Items are taken only a little ahead of the results.
    A call must draw no random numbers from a shared generator, and any work that it hands to this
    function stays on its own thread.

    >>> list(in_parallel(abs, [-1, 2, -3]))
    [1, 2, 3]
    """
    if rows < LEAST_ROWS or _is_worker.get() or (count := threads()) == 1:
        return map(function, items)
    first = list(islice(items := iter(items), 2))
    return _threaded(function, chain(first, items), count) if first[1:] else map(function, first)


def _threaded(function: Callable[[T], R], items: Iterable[T], count: int) -> Iterator[R]:
    def work(item: T) -> R:
        _is_worker.set(True)
        return function(item)

    running: deque[Future[R]] = deque()
    with one_blas_thread(), ThreadPoolExecutor(count) as pool:
        try:
            for item in items:
                running.append(pool.submit(copy_context().run, work, item))
                if len(running) > 2 * count:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS to one thread, because its rounding would follow the number of cores.

    The limit is the whole process's, and only the thread that set it can lift it. So of callers
    that overlap, the first does both.
    """
    with ExitStack() as stack:
        with _limiting:
            if not _found and threads() > 1:
                stack.callback(_found.clear)
                _found.append(_blas_threads())
                stack.enter_context(_blas(len(sys.modules)).limit(limits=1))
        yield


def _blas_threads() -> int:
    counts = (library.num_threads for library in _blas(len(sys.modules)).lib_controllers)
    return min(counts, default=_MOST_THREADS)


@functools.lru_cache(1)
def _blas(modules: int) -> Any:
    """The BLAS libraries, which are looked for again only when more `modules` are imported."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
