"""Memory checks, which fail before an allocation that cannot fit."""

import mmap
from collections.abc import Callable

from gpubp.utils import cgroups

_MAX_UNCHECKED_BYTES = 1 << 24  # querying the system would take longer than so small a job


def format_bytes(count: float) -> str:
    """Format a byte count with a decimal unit, such as "1.5 GB"."""
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"


def is_mapped(array: object) -> bool:
    """Return whether an array views a memory-mapped file, even if it is not an np.memmap."""
    while (base := getattr(array, "base", getattr(array, "obj", None))) is not None:
        array = base
    return isinstance(array, mmap.mmap)


def get_available_memory() -> int:
    """Return the bytes that can be allocated within the system, cgroup and rlimit limits."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    free_bytes = [psutil.virtual_memory().available]
    private_bytes = usage.rss - getattr(usage, "shared", 0)
    free_bytes += [limit - private_bytes for limit in cgroups.get_memory_limits()]
    address_space_limit = process.rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else 0
    if address_space_limit > 0:
        free_bytes.append(address_space_limit - usage.vms)
    return max(0, min(free_bytes))


def require_memory(
    required_bytes: int, purpose: str, advice: str, get_free_bytes: Callable[[], int] | None = None
) -> None:
    """Raise a MemoryError that names `purpose` and `advice` unless `required_bytes` are free."""
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    available = (get_free_bytes or get_available_memory)()
    if required_bytes > available:
        raise MemoryError(
            f"{purpose} needs {format_bytes(required_bytes)} of memory and "
            f"{format_bytes(available)} is available; {advice}"
        )
