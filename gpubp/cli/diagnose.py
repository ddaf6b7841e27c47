"""`gpubp diagnose`: the diagnosis of the course's nnCostFunction, written in Octave or MATLAB."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpubp.cli import options
from gpubp.cli.options import FILE
from gpubp.cli.report import print_result

if TYPE_CHECKING:
    from gpubp.textbook.diagnosis import Diagnosis

_CASES_VARIABLE = "gpubp_cases"
_SCRIPT = """\
load('{cases}');
answers = struct();
for i = 1:numel(gpubp_cases)
  c = gpubp_cases{{i}};
  [J, grad] = {function}(c.params, c.layers(1), c.layers(2), c.layers(3), c.X, c.y, c.lambda);
  answers.(sprintf('J%d', i)) = J;
  answers.(sprintf('grad%d', i)) = grad;
end
save('{answers}', '-v7', '-struct', 'answers');
"""


def _write_cases(path: Path) -> None:
    """Write each case in the course's notation, with the trace of its correct answer."""
    import numpy as np
    import scipy.io

    from gpubp.io.matlab import has_variable
    from gpubp.textbook.diagnosis import make_cases
    from gpubp.textbook.functions import trace
    from gpubp.utils.atomic import FileType, open_atomic

    structs = [
        {
            "params": case.params,
            "layers": np.array(case.layers, float),
            "X": case.X,
            "y": case.Y.argmax(axis=1) + 1.0,
            "lambda": case.lam,
            "right": trace(*case),
        }
        for case in make_cases()
    ]
    file_type = FileType(
        "a file of gpubp's cases", lambda existing: has_variable(existing, _CASES_VARIABLE)
    )
    with open_atomic(path, file_type) as file:
        scipy.io.savemat(file, {_CASES_VARIABLE: structs}, oned_as="column")


def _diagnose_answer_file(path: Path) -> Diagnosis:
    from gpubp.io.matlab import read_mat_shapes, read_variables
    from gpubp.textbook.diagnosis import diagnose_answers, make_cases, parse_answer

    cases = make_cases()
    names = [f"{name}{i}" for i in range(1, len(cases) + 1) for name in ("J", "grad")]
    if not set(names) <= set(read_mat_shapes(path)):
        raise ValueError(
            f"{path} does not hold an answer to each case; gpubp diagnose --write cases.mat shows "
            "how to make them"
        )
    values = read_variables(path, names)
    return diagnose_answers(
        cases, list(map(parse_answer, cases, values[::2], values[1::2], strict=False))
    )


def _diagnose_in_octave(source: Path) -> Diagnosis:
    """Run the function in its own directory, so that it finds helpers such as sigmoid.m."""
    import shutil
    import subprocess
    import tempfile

    if not source.is_file():
        raise FileNotFoundError(f"{source} does not exist; check the name and the directory")
    if not source.stem.isidentifier():
        raise ValueError(f"{source.stem!r} cannot be the name of a function; rename the file")
    octave = shutil.which("octave-cli")
    if not octave:
        raise RuntimeError("octave-cli is not on the PATH; use gpubp diagnose --write cases.mat")
    with tempfile.TemporaryDirectory() as directory:
        cases_path, answers_path = Path(directory, "cases.mat"), Path(directory, "answers.mat")
        _write_cases(cases_path)
        script = _SCRIPT.format(
            cases=_escape_quotes(cases_path),
            answers=_escape_quotes(answers_path),
            function=source.stem,
        )
        command = [octave, "--norc", "--no-history", "--quiet", "--eval", script]
        process = subprocess.run(command, cwd=source.parent, input=b"", capture_output=True)
        if not answers_path.exists():
            message = process.stderr.decode(errors="replace").strip()
            raise RuntimeError(f"Octave could not run {source}:\n{message}")
        return _diagnose_answer_file(answers_path)


def _escape_quotes(path: Path) -> str:
    """Escape a path for a single-quoted Octave string."""
    return str(path).replace("'", "''")


@click.command()
@click.argument("file", metavar="FUNCTION.m|ANSWERS.mat", type=FILE, required=False)
@click.option("--write", type=FILE, metavar="CASES.mat", help="Write the cases, to run yourself.")
@options.json_option
def diagnose(file: Path | None, write: Path | None, as_json: bool) -> None:
    """Find the first mistake in your nnCostFunction.m. The status is 1 if there is one.

    Given the .m file, it runs Octave. With MATLAB, or with Octave elsewhere, start with --write.
    """
    from gpubp.utils.logs import log_message

    if write and not file:
        _write_cases(write)
        log_message(f"Saved {write}. Run these lines, and then: gpubp diagnose answers.mat\n")
        names = {
            "cases": _escape_quotes(write),
            "answers": "answers.mat",
            "function": "nnCostFunction",
        }
        click.echo(_SCRIPT.format(**names), nl=False)
        return
    if write or not file or file.suffix not in (".m", ".mat"):
        raise click.UsageError(
            "give a .m file, a .mat file of answers, or --write; in Python, call gpubp.diagnose"
        )
    diagnosis = _diagnose_in_octave(file) if file.suffix == ".m" else _diagnose_answer_file(file)
    summary = {"passed": diagnosis.passed, "message": diagnosis.message}
    print_result(as_json, summary, diagnosis.message)
    if not diagnosis.passed:
        raise SystemExit(1)
