"""The CPU core budget, the worker thread pool and the BLAS thread limit.

The BLAS thread count is process-wide and affects rounding, so one caller at a time acquires the
cores, and the count is restored on release.
"""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from gpubp.utils import cgroups
from gpubp.utils.locks import GeneratorContext, is_lock_owned


@cache
def get_blas_controller() -> Any:
    """Return the controller of the BLAS in NumPy's wheel, or else of every loaded BLAS."""
    from threadpoolctl import ThreadpoolController

    controller = ThreadpoolController().select(user_api="blas")
    paths = [lib.filepath for lib in controller.lib_controllers]
    return controller.select(filepath=[p for p in paths if "numpy" in Path(p).parent.name] or paths)


@cache
def _get_cpu_quota() -> int:
    """Return the number of cores that the cgroup quota allows."""
    return min(cgroups.get_core_limits(), default=os.cpu_count() or 1)


def get_affinity() -> set[int]:
    """Return the indices of the cores on which this process may run."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))


class CorePool:
    def __init__(self) -> None:
        self.local_process_count = 1  # the processes that share this machine
        self.competing_process_count = (
            1  # those whose affinity overlaps this one's, including itself
        )
        self.cached_count = 0  # the result of `count_available` since `acquire`, or 0
        self._blas_limits = ExitStack()
        self._reset()

    def _reset(self) -> None:
        """Reset the lock and the workers, which are unusable in a forked child."""
        self._restore_blas()
        self._lock = threading.RLock()
        self._task_queues: list[SimpleQueue[Any]] = []

    def acquire(self, prepare: Callable[[], None] | None = None) -> GeneratorContext:
        """Return a reentrant context that locks the cores and disables floating-point warnings."""
        return GeneratorContext(self._hold_lock(prepare))

    def _hold_lock(self, prepare: Callable[[], None] | None) -> Generator[None]:
        is_nested = is_lock_owned(self._lock)
        with self._lock:
            if is_nested:
                if prepare:
                    prepare()
                yield
                return
            try:
                self._restore_blas()  # KeyboardInterrupt may have cut the previous release short
                with np.errstate(all="ignore"):
                    if prepare:
                        prepare()
                    yield
            finally:
                self._restore_blas()

    def count_available(self) -> int:
        """Return the core count that the affinity, cgroup quota and BLAS limit all allow."""
        if not self.cached_count:
            limits = [lib.get_num_threads() for lib in get_blas_controller().lib_controllers]
            limits += [
                _get_cpu_quota() // self.local_process_count,
                len(get_affinity()) // self.competing_process_count,
            ]
            self.cached_count = max(1, min(limits))
        return self.cached_count

    def limit_blas(self, threads: int) -> None:
        """Lower the BLAS thread count to `threads` until the outermost `acquire` exits."""
        if any(lib.get_num_threads() > threads for lib in get_blas_controller().lib_controllers):
            # Unless it is used as a context, threadpoolctl blocks later limits from other threads.
            self._blas_limits.enter_context(get_blas_controller().limit(limits=threads))

    def _restore_blas(self) -> None:
        if self.cached_count:  # otherwise no limit was set
            self._blas_limits.close()
        self.cached_count = 0

    def run_tasks[T](self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run `tasks` concurrently, the first on this thread; return their results in order."""
        while len(self._task_queues) < len(tasks) - 1:
            task_queue: SimpleQueue[Any] = SimpleQueue()
            single_threaded_libraries = [
                lib for lib in get_blas_controller().lib_controllers if lib.get_num_threads() == 1
            ]
            threading.Thread(
                None, _run_worker, "gpubp", (task_queue, single_threaded_libraries), daemon=True
            ).start()
            self._task_queues.append(task_queue)
        result_queues: list[SimpleQueue[Any]] = [SimpleQueue() for _ in tasks[1:]]
        for task_queue, task, result_queue in zip(
            self._task_queues, tasks[1:], result_queues, strict=False
        ):
            task_queue.put((task, result_queue))
        try:
            first_result = tasks[0]()
        finally:  # the workers must finish before the BLAS thread count is restored
            worker_results = [result_queue.get() for result_queue in result_queues]
        for result in worker_results:
            if isinstance(result, BaseException):
                raise result
        return [first_result, *worker_results]


def _run_worker(task_queue: SimpleQueue[Any], single_threaded_libraries: list[Any]) -> None:
    """Run tasks from `task_queue`. Executor futures would add 5% GIL time on exercise 4."""
    np.seterr(all="ignore")
    for lib in single_threaded_libraries:
        if lib.get_num_threads() > 1:  # an OpenMP BLAS has a per-thread count
            lib.set_num_threads(1)
    while True:
        task, result_queue = task_queue.get()
        try:
            result_queue.put(task())
        except BaseException as error:
            result_queue.put(error)
        del task, result_queue


cores = CorePool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=cores._reset)
