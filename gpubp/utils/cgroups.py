"""The resource limits that a container or a scheduler sets through cgroups version 1 or 2."""

from functools import cache
from math import ceil
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_UNLIMITED = ("max", "-1")  # version 1 reports unlimited memory as a huge number instead


def _find_directories(controller: str) -> list[Path]:
    """Return this process's cgroups and their ancestors. Version 2 lists no controllers."""
    directories = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group_path = Path(group.lstrip("/"))
            root = _ROOT / controller if controllers else _ROOT
            directories += [root / path for path in (group_path, *group_path.parents)]
    return directories


def _read_limits(controller: str, *versions: tuple[str, ...]) -> list[list[int]]:
    """Return the integers in each version's files, for every cgroup that sets a limit."""
    contents = [
        " ".join((directory / name).read_text() for name in names).split()
        for directory in _find_directories(controller)
        for names in versions
        if (directory / names[0]).exists()
    ]
    return [list(map(int, fields)) for fields in contents if fields[0] not in _UNLIMITED]


@cache
def get_memory_limits() -> list[int]:
    """Return the memory limit of each enclosing cgroup, in bytes."""
    return [
        limit for (limit,) in _read_limits("memory", ("memory.max",), ("memory.limit_in_bytes",))
    ]


@cache
def get_core_limits() -> list[int]:
    """Return the CPU quota of each enclosing cgroup (`docker run --cpus`), rounded up to cores."""
    quotas = _read_limits("cpu", ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return [ceil(quota / period) for quota, period in quotas]
