"""`gpubp train`."""

import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import click

from gpubp.cli import files, options
from gpubp.cli.mpi import MpiCommand, with_communicator
from gpubp.cli.options import FILE
from gpubp.cli.report import print_result
from gpubp.cli.signals import SignalHandler
from gpubp.utils.paths import as_path

if TYPE_CHECKING:
    from gpubp.distributed.communicator import Communicator
    from gpubp.io.options import ReadOptions
    from gpubp.model.history import History
    from gpubp.model.model import Model
    from gpubp.preprocessing.preprocessor import Preprocessor

type Keywords = dict[str, Any]  # of gpubp.train
_SIGNAL_EXIT_OFFSET = 128  # a process killed by a signal exits with this plus the signal number


def _parse_sizes(
    context: click.Context, option: click.Option, text: str | None
) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise click.BadParameter(f"expected integers, such as 64,32, not {text!r}") from None


def _parse_fraction_or_path(
    context: click.Context, option: click.Option, text: str | None
) -> object:
    if text is None:
        return None
    try:
        return float(text)
    except ValueError:
        return as_path(text)


@dataclass(frozen=True)
class _InputFiles:
    """The files to train on, and how to read them."""

    data: Path
    target: tuple[str, ...]
    labels: Path | None
    validation: Path | None
    validation_labels: Path | None
    read_options: ReadOptions

    def check_outputs(self, out: Path, plot: Path | None) -> None:
        """Raise before training if an output path cannot be written."""
        from gpubp.model.file import MODEL_FILE_TYPE, check_name
        from gpubp.utils.atomic import check_writable

        if str(out) == "-":
            raise ValueError("a model cannot be written to stdout; pass a file path as --out")
        paths = self.data, self.labels, self.validation, self.validation_labels
        files.check_distinct_paths(out, *paths)
        check_name(out)
        check_writable(out, MODEL_FILE_TYPE)
        files.check_plot(plot, out, *paths)

    def read_keywords(self, keywords: Keywords, communicator: Communicator) -> Keywords:
        """Read this rank's rows, and return them as keywords of gpubp.train."""
        from gpubp.io.read import read_data
        from gpubp.preprocessing.labels import match_target_columns
        from gpubp.training.dataset import resolve_column_roles

        names = "ignore", "categorical", "groups", "time", "sample_weight"
        column_roles = resolve_column_roles(*map(keywords.get, names))
        read = partial(
            read_data, options=self.read_options, part=(communicator.rank, communicator.size)
        )
        rows = read(self.data, target=self.target, labels=self.labels, **column_roles)
        data_keywords = {"X": rows.X, "y": rows.y, "target_names": rows.target_names}

        def read_validation(preprocessor: Preprocessor) -> tuple[Any, Any]:
            """Parse the columns with the types inferred from the training file."""
            assert self.validation and rows.y is not None
            is_text = rows.y.dtype.kind in "OU"
            validation = read(
                self.validation,
                target=rows.target_names or (),
                labels=self.validation_labels,
                encoding=preprocessor,
                text_target=is_text,
                classes=rows.y.ravel() if is_text else None,
            )
            assert validation.y is not None
            y = match_target_columns(validation.y, validation.target_names, rows.target_names)
            return validation.X, y

        return data_keywords | {"validation": read_validation} if self.validation else data_keywords


@click.command(cls=MpiCommand)
@options.data_argument
@click.option("--out", type=FILE, required=True, help="The model file to write.")
@options.target_option
@options.labels_option
@click.option("--ignore", multiple=True, metavar="COLUMN", help="Exclude it; may be repeated.")
@click.option("--categorical", multiple=True, metavar="COLUMN", help="Encode it as categories.")
@click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="Of dates like 03/04/2020.")
@click.option("--task", help="classification, binary, multiclass, multilabel or regression.")
@click.option("--loss", help="logistic or softmax for classes; squared or poisson for numbers.")
@click.option(
    "--hidden", callback=_parse_sizes, metavar="SIZES", help="One network, such as 64,32."
)
@click.option("--members", type=int, help="The ensemble size: networks to train and average.")
@click.option("--knots", type=int, help="Maximum piecewise-linear bins for a numeric column.")
@click.option("--activation", help="relu (the default), sigmoid, tanh or identity.")
@click.option("--lam", type=float, help="The strength of the L2 penalty, instead of a search.")
@click.option("--scale/--no-scale", default=True, help="Whether inputs and targets are scaled.")
@click.option("--solver", help="lbfgs, adam, sgd or gd.")
@click.option("--max-iter", type=int, help="Iterations, or epochs of adam and sgd.")
@click.option("--batch-size", type=int, help="For adam and sgd.")
@click.option("--learning-rate", type=float, help="A constant rate, instead of the schedule.")
@click.option(
    "--dropout", type=float, help="The fraction of hidden units dropped, for adam and sgd."
)
@click.option(
    "--validation",
    metavar="FRACTION|FILE",
    callback=_parse_fraction_or_path,
    help="The validation set, for model selection and the reported metrics.",
)
@click.option("--validation-labels", type=FILE, help="The targets of a validation file.")
@click.option("--group", "groups", metavar="COLUMN", help="Validate on new values of it.")
@click.option("--time", metavar="COLUMN", help="Validate on later values of it.")
@click.option("--patience", type=int, help="Iterations without improvement before stopping.")
@click.option("--class-weight", type=click.Choice(["balanced"]), help="Weight classes equally.")
@click.option("--weight", "sample_weight", metavar="COLUMN", help="The sample weights.")
@click.option("--positive", metavar="LABEL", help="Of two classes; the default is the minority.")
@click.option("--time-limit", type=float, metavar="SECONDS", help="Save the model after this long.")
@click.option("--seed", default=0, show_default=True)
@options.backend_option
@click.option("--dtype", type=click.Choice(["float32", "float64"]), help="The default is float32.")
@click.option("--precision", help="tf32 lets a GPU round the inputs of float32 products.")
@click.option("--checkpoint-every", type=float, metavar="SECONDS", help="The default is 10.")
@click.option("--resume", is_flag=True, help="Continue from the checkpoint next to --out.")
@click.option("--mpi/--no-mpi", default=None, help="Train one model on all the ranks of mpiexec.")
@click.option(
    "--plot", type=FILE, help="Plot the regularization path, or else the learning curves."
)
@options.json_option
@with_communicator
@options.add_read_options
def train(
    data: Path,
    out: Path,
    target: tuple[str, ...],
    labels: Path | None,
    validation_labels: Path | None,
    plot: Path | None,
    as_json: bool,
    reading: ReadOptions,
    communicator: Communicator,
    **option_values: Any,
) -> None:
    """Train a model on DATA, and evaluate it on held-out rows.

    Omitted options are selected from the data.
    """
    from gpubp.training.checkpoint import CHECKPOINT_SUFFIX, delete_checkpoint, lock_checkpoint

    start_time = perf_counter()
    validation_path = (
        option_values["validation"] if isinstance(option_values["validation"], Path) else None
    )
    if validation_labels and not validation_path:
        raise ValueError("--validation-labels requires a file as --validation")
    keywords = {name: value for name, value in option_values.items() if value is not None}
    inputs = _InputFiles(data, target, labels, validation_path, validation_labels, reading)
    communicator.run_on_root(lambda: inputs.check_outputs(out, plot))
    checkpoint = out.with_name(out.name + CHECKPOINT_SUFFIX)

    with ExitStack() as lock:
        communicator.run_on_root(lambda: lock.enter_context(lock_checkpoint(checkpoint)))
        model = _train_or_exit(
            keywords | inputs.read_keywords(keywords, communicator), checkpoint, communicator
        )
        if communicator.rank:
            return
        model.save(out)
        if model.history.reason != "time_limit":
            delete_checkpoint(checkpoint)
    if plot:
        from gpubp import plots

        make_plot = plots.validation_curve if model.history.path else plots.learning_curves
        plots.save(make_plot(model), plot)
    result = _build_report(model, out, perf_counter() - start_time)
    print_result(as_json, result, _format_report(model.history, result))


def _train_or_exit(keywords: Keywords, checkpoint: Path, communicator: Communicator) -> Model:
    import gpubp
    from gpubp.model.file import MODEL_FILE_TYPE
    from gpubp.utils.logs import log_message

    with SignalHandler(raise_immediately=communicator.size == 1) as signals:
        with suppress(KeyboardInterrupt):
            model = gpubp.train(
                comm=communicator.comm,
                checkpoint=checkpoint,
                verbose=True,
                callback=lambda _: signals.received,
                **keywords,
            )
            if model.history.reason != "callback":
                return model
        if checkpoint.is_file() and MODEL_FILE_TYPE.matches(checkpoint):
            log_message(f"Interrupted; add --resume to continue from {checkpoint}.")
        else:
            log_message("Interrupted; nothing was saved.")
        sys.exit(_SIGNAL_EXIT_OFFSET + max(communicator.allgather(signals.received)))


def _build_report(model: Model, out: Path, seconds: float) -> dict[str, Any]:
    history = model.history
    kept_index = (history.best_iteration or len(history.cost)) - 1
    return {
        "model": str(out),
        "task": model.task,
        "layers": model.layers,
        "members": model.members,
        "solver": history.settings["solver"],
        "lam": history.settings["lam"],
        "backend": history.settings["backend"],
        "iterations": len(history.cost),
        "cost": history.cost[kept_index] if history.cost else None,
        "validation_loss": history.validation_loss[kept_index] if history.validation_loss else None,
        "held_out": history.held_out,
        "stop": history.stop,
        "seconds": seconds,
    }


def _format_report(history: History, result: dict[str, Any]) -> str:
    from gpubp.model.summary import format_validation_scores

    lines = [history.stop, "Saved {model} after {seconds:.2f} s.".format(**result)]
    step_count = len(history.path)
    if step_count > 1:
        lines.insert(
            0, f"Of {step_count} values of lam, {result['lam']:.3g} did best on held-out rows."
        )
    if history.held_out:
        return "\n".join([*lines, "", format_validation_scores(history.held_out)])
    if result["cost"] is not None:
        lines.append("The cost is {cost:.4g} after {iterations} iterations.".format(**result))
    return "\n".join([*lines, "There are no validation metrics; add --validation 0.1 to get them."])
