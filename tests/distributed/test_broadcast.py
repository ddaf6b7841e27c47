PROGRAM = """
import tracemalloc
import numpy as np
from mpi4py.MPI import COMM_WORLD as comm
from gpubp.distributed.communicator import Communicator

communicator, state = Communicator(comm), {"S": np.full(1 << 20, 1.0 + comm.rank)}
communicator.broadcast(None)
tracemalloc.start()
assert (communicator.broadcast(state)["S"][::1000] == 1).all()
assert comm.rank or tracemalloc.get_traced_memory()[1] < state["S"].nbytes / 10
"""


def test_arrays_are_broadcast_outside_the_pickle(mpi):
    """A pickle is one message, which Open MPI limits to 2 GiB. A checkpoint may be larger."""
    job = mpi.run(2, "-c", PROGRAM)
    assert job.returncode == 0, job.stderr
