"""Memory limits are detected, and checked against the decompressed size of a file."""

import gzip

import pytest

from gpubp.io.read import read_data
from gpubp.utils import cgroups, memory

CGROUPS = {
    "version 2": {
        "membership": "1:name=x:/other\n0::/job/step\n",
        "job/step/memory.max": "max\n",
        "job/memory.max": "4096\n",
        "cpu.max": "150000 100000\n",
    },
    "version 1": {
        "membership": "5:memory:/job/step\n4:cpu,cpuacct:/job/step\n1:name=x:/other\n",
        "memory/job/step/memory.limit_in_bytes": "9223372036854771712\n",
        "memory/job/memory.limit_in_bytes": "4096\n",
        "cpu/job/cpu.cfs_quota_us": "-1\n",
        "cpu/job/cpu.cfs_period_us": "100000\n",
        "cpu/cpu.cfs_quota_us": "150000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_limits_are_read_from_ancestor_cgroups(version, tmp_path, monkeypatch):
    for name, text in CGROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "get_memory_limits", cgroups.get_memory_limits.__wrapped__)
    assert cgroups.get_core_limits.__wrapped__() == [2]
    assert min(cgroups.get_memory_limits()) == 4096 and memory.get_available_memory() == 0


def test_memory_check_uses_the_decompressed_size(tmp_path, monkeypatch):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 5_000_000))
    monkeypatch.setattr(memory, "get_available_memory", lambda: 50_000_000)
    with pytest.raises(MemoryError, match="Parquet"):
        read_data(path)
