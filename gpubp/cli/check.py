"""`gpubp check`."""

import json
import warnings
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING

import click

from gpubp.cli.options import backend_option, json_option

if TYPE_CHECKING:
    from gpubp.backends import Backend
    from gpubp.cli.timing import Timing

_COLUMNS = "backend", "network", "rows", "evaluation", "L-BFGS iteration", "Adam step"
_WIDTHS = 7, 16, 5, 12, 16, 12


def _explain_selection(selected: Backend, requested: str) -> str:
    """Return why a backend was selected and, if no GPU works, the remedy."""
    from gpubp.backends import get_backend
    from gpubp.backends.cuda import NoGpuError

    try:
        if requested == "auto" and "GPUBP_BACKEND" not in selected.reason:
            get_backend("cuda")
    except NoGpuError as error:
        return str(error)
    return selected.reason


def _format_table_row(*cells: str) -> str:
    """Return a row of a Markdown table that also reads well as plain text."""
    return "| " + " | ".join(map(str.rjust, cells, _WIDTHS)) + " |"


def _print_timings(backends: list[Backend], print_line: Callable[[str], None]) -> list[Timing]:
    from gpubp.backends.base import FallBackWarning
    from gpubp.cli import timing

    print_line(f"\nTimes in float32. An Adam step is a batch of {timing.BATCH_SIZE} rows.\n")
    print_line(_format_table_row(*_COLUMNS))
    print_line(_format_table_row(*["-" * (width - 1) + ":" for width in _WIDTHS]))
    timings = []
    with warnings.catch_warnings(action="error", category=FallBackWarning):
        for measured in timing.measure_timings(backends):
            backend, layers, rows, *seconds = measured
            times = [f"{1000 * each:.3f} ms" for each in seconds]
            print_line(_format_table_row(backend, "-".join(map(str, layers)), f"{rows:,}", *times))
            timings.append(measured)
    return timings


@click.command()
@backend_option
@json_option
def check(backend: str, as_json: bool) -> None:
    """Verify this machine's backend, and time it."""
    from gpubp.backends import get_backend
    from gpubp.backends.base import FallBackWarning
    from gpubp.cli import selfcheck

    def print_line(line: str) -> None:
        """Each line is printed at once, since a GPU first has to compile its kernels."""
        if not as_json:
            click.echo(line)

    selected = get_backend(backend)
    backends, versions = (
        selfcheck.list_backends_to_check(selected),
        selfcheck.get_versions(selected),
    )
    for name, text in (
        *versions.items(),
        ("backend", f"{selected.name}: {_explain_selection(selected, backend)}\n"),
    ):
        print_line(f"{name:<18}{text}")

    results = []
    for result in chain.from_iterable(map(selfcheck.run_checks, backends)):
        print_line(str(result))
        results.append(result)
    timings = []
    if all(result.passed for result in results):  # time only a correct backend
        try:
            timings = _print_timings(backends, print_line)
        except FallBackWarning as warning:
            results.append(selfcheck.CheckResult(selected.name, "timing", False, str(warning)))
            print_line(str(results[-1]))

    failed = [result.title for result in results if not result.passed]
    if as_json:
        report = {
            "backend": selected.name,
            "reason": selected.reason,
            "passed": not failed,
            "versions": versions,
            "checks": [result._asdict() for result in results],
            "timings": [measured._asdict() for measured in timings],
            "calibration": {} if failed else selected.calibrate(),
        }
        click.echo(json.dumps(report))
    if failed:
        raise click.ClickException(f"these checks failed: {', '.join(failed)}")
