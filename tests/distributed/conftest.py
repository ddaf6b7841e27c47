import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

TIMEOUT = 120


class Launcher:
    """Starts Python on MPI ranks, and kills any jobs that remain at `close`."""

    def __init__(self, mpiexec):
        self.mpiexec, self.jobs = mpiexec, []

    def start(self, rank_count, *arguments, env=()):
        command = [self.mpiexec, "-n", rank_count, sys.executable, "-W", "error", *arguments]
        settings = {"GPUBP_BACKEND": "cpu", "PYTHONPATH": str(Path(__file__).parents[2])}
        job = subprocess.Popen(
            list(map(str, command)), env=os.environ | settings | dict(env), text=True,
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        )  # fmt: skip
        self.jobs.append(job)
        return job

    def finish(self, job):
        out, err = job.communicate(timeout=TIMEOUT)
        return subprocess.CompletedProcess(job.args, job.returncode, out, err)

    def run(self, rank_count, *arguments, env=()):
        return self.finish(self.start(rank_count, *arguments, env=env))

    def close(self):
        for job in self.jobs:
            if job.poll() is None:
                for process in psutil.Process(job.pid).children(recursive=True):
                    process.kill()
                job.kill()
                self.finish(job)


@pytest.fixture(scope="module")
def mpi():
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (find_spec("mpi4py") and (mpiexec := shutil.which("mpiexec", path=search_path))):
        fail_or_skip = pytest.fail if "GPUBP_REQUIRE_MPI" in os.environ else pytest.skip
        fail_or_skip("mpi4py and mpiexec are needed: pip install mpi4py mpich")
    launcher = Launcher(mpiexec)
    yield launcher
    launcher.close()
