"""The selection of a backend."""

import os
import re
from functools import cache
from typing import Any

from gpubp.backends import cuda
from gpubp.backends.base import Backend
from gpubp.backends.cpu import Cpu
from gpubp.backends.cuda import estimates
from gpubp.backends.host import get_gpu_index

__all__ = ["Backend", "get_backend", "select_backend"]

PRECISIONS = ("float32", "tf32")


def get_backend(name: str | Backend = "auto", precision: str = "float32") -> Backend:
    """Return a backend. Its `name` says which it is, and its `reason` why it was selected.

    Parameters
    ----------
    name : {"auto", "cpu", "cuda", "cuda:N"} or Backend
        "auto" is a working GPU, or else the CPU. The variable GPUBP_BACKEND overrides "auto".
    precision : {"float32", "tf32"}
        "tf32" lets a GPU round the inputs of float32 products to 11 bits. The CPU ignores it.

    Raises
    ------
    ValueError
        If `name` or `precision` is unknown.
    NoGpuError
        If a GPU is requested and cannot be used.
    """
    return select_backend(None, name, precision)


def select_backend(
    data: Any,
    name: str | Backend,
    precision: str = "float32",
    local_rank: int = 0,
    job_flops: float | None = None,
) -> Backend:
    """As `get_backend`, for a job on some data.

    Data on a GPU is used on that GPU. Otherwise the default GPU is `local_rank`, modulo the visible
    ones, and "auto" selects it only if `job_flops` would take the CPU longer than a GPU's start.
    """
    if isinstance(name, Backend):
        return name
    if precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}; use one of {', '.join(PRECISIONS)}")
    if (index := get_gpu_index(data)) is not None:
        local_rank, job_flops = index, None
    if name == "auto" and (override := os.environ.get("GPUBP_BACKEND", "").strip()):
        return _open_backend(override.lower(), precision, "GPUBP_BACKEND", local_rank)
    break_even_flops = estimates.START_SECONDS * estimates.CPU_FLOPS_PER_SECOND
    if name == "auto" and job_flops is not None and job_flops < break_even_flops:
        return _get_cpu_backend("the job would end before a GPU had started")
    return _open_backend(name, precision, "the caller", local_rank)


@cache
def _get_cpu_backend(reason: str) -> Backend:
    return Cpu(reason)


@cache
def _open_backend(name: str, precision: str, requester: str, local_rank: int) -> Backend:
    reason = f"{requester} asked for {name}"
    if name == "cpu":
        return _get_cpu_backend(reason)
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", str(name))
    if not match:
        raise ValueError(
            f"unknown backend {name!r} from {requester}; use auto, cpu, cuda or cuda:N"
        )
    try:
        index = int(match[1]) if match[1] else local_rank and local_rank % cuda.count_devices()
        from gpubp.backends.cuda.opening import open_device

        return open_device(index, precision, "a GPU works" if name == "auto" else reason)
    except cuda.NoGpuError as error:
        if name == "auto":
            return _get_cpu_backend(error.cause)
        raise


if hasattr(os, "register_at_fork"):  # a child cannot use its parent's GPU, so it selects again
    os.register_at_fork(after_in_child=_open_backend.cache_clear)
