"""Running a command as one of the processes that mpiexec or srun has started."""

import os
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from gpubp.cli.report import USER_ERRORS, print_error
from gpubp.utils.extras import import_extra

_WORLD_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def _count_launched_processes() -> int:
    """Return the launcher's process count. mpiexec overrides an enclosing Slurm step."""
    sizes = (os.environ.get(name, "") for name in _WORLD_SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdigit()), 1)


def _get_mpi_comm(mpi: bool | None) -> Any:
    process_count = _count_launched_processes()
    if mpi is None and process_count > 1:
        raise ValueError(
            "several processes were started, and each would overwrite the model; add --mpi to "
            "train one model together, or --no-mpi if each has an --out of its own"
        )
    if not mpi:
        return None
    comm = import_extra("mpi4py.MPI", "mpi", "--mpi").COMM_WORLD
    if comm.size == 1 < process_count:
        raise ValueError(
            f"{process_count} processes were started, but MPI sees each alone, so each would "
            "overwrite the model; use the mpiexec of the MPI that mpi4py loads, or srun --mpi=pmi2"
        )
    return comm


class MpiCommand(click.Command):
    """A command whose usage errors are printed by rank 0 only."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        mpi = "--mpi" in args  # the parser empties the list
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if mpi and _get_mpi_comm(mpi).rank:
                ctx.exit(error.exit_code)
            raise


def _report_error(error: BaseException) -> None:
    if isinstance(error, USER_ERRORS):
        print_error(error)
    else:
        traceback.print_exception(error)


def with_communicator(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `mpi` option by a `communicator`, and report each error on one rank."""

    @wraps(command)
    def run_command(mpi: bool | None, **arguments: Any) -> None:
        from gpubp.distributed.communicator import Communicator
        from gpubp.utils.logs import suppress_messages

        communicator = Communicator(_get_mpi_comm(mpi))
        try:
            with (
                communicator.guard_collectives(_report_error),
                suppress_messages(communicator.rank > 0),
            ):
                command(communicator=communicator, **arguments)
        except Exception:
            if communicator.rank:  # every rank has failed
                sys.exit(1)
            raise

    return run_command
