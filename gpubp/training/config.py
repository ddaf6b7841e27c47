"""The parameters of training, validated on construction. None selects a value from the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpubp.backends import Backend
from gpubp.backends.host import to_numpy
from gpubp.distributed.communicator import Communicator
from gpubp.model.model import Model
from gpubp.objective.arguments import resolve_working_dtype
from gpubp.optimize.settings import METHODS
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.preprocessing.table import Names, to_names
from gpubp.utils import checks

# A fraction of the rows, a pair (X, y), a function that reads that pair for a preprocessor, or a
# table or path that has the target column.
type Validation = float | tuple[Any, Any] | Callable[[Preprocessor], tuple[Any, Any]] | Any


@dataclass(frozen=True)
class ReadConfig:
    """How X and y become a dataset."""

    ignore: Names = ()  # columns to exclude, by name or by 1-based index
    categorical: Names = ()  # numeric columns to encode as categories
    date_order: str | None = None  # dmy or mdy, for dates such as 03/04/2020
    encoding: Preprocessor | None = None  # a preprocessor that is already fitted
    task: str = "auto"  # or classification, binary, multiclass, multilabel or regression
    classes: Any = None  # all labels, including those absent from y
    loss: str | None = None  # logistic, softmax, squared or poisson
    target_names: Sequence[str] | None = None
    positive: Any = None  # the label of one of two classes; by default the minority class
    sample_weight: Any = None  # a column name, or shape (row_count,)
    class_weight: Any = None  # "balanced", or a mapping from labels to weights
    validation: Validation = None  # the validation set, which replaces cross-validation
    groups: Any = None  # a column name, or shape (row_count,); a group never spans two folds
    time: Any = None  # likewise; validation rows are later than the training rows

    def __post_init__(self) -> None:
        if self.date_order is not None:
            checks.check_name("date_order", self.date_order, ("dmy", "mdy"))

    @property
    def excluded_columns(self) -> tuple[str, ...]:
        """The columns that are no inputs: the ignored ones, the groups and the weights."""
        names = [name for name in (self.groups, self.sample_weight) if isinstance(name, str)]
        return (*to_names(self.ignore), *names)


@dataclass(frozen=True)
class ModelConfig:
    """The architecture, the ensemble and the input scaling."""

    hidden: Sequence[int] | int | None = None  # units in each hidden layer; implies one network
    activation: str | None = None  # relu, tanh, sigmoid or identity
    members: int | None = None  # the ensemble size
    knots: int | None = None  # the maximum bins for each column of the piecewise-linear encoding
    scale: bool = True  # whether inputs and regression targets are scaled

    def __post_init__(self) -> None:
        checks.check_boolean("scale", self.scale)
        if self.members is not None:
            checks.check_count("members", self.members)
        if self.knots is not None:
            checks.check_count("knots", self.knots, minimum=0)
        if self.knots and not self.scale:
            raise ValueError(f"knots={self.knots} requires scale=True; omit knots or scale")


@dataclass(frozen=True)
class SolverConfig:
    """The optimizer, the L2 penalty and the stopping criteria."""

    solver: str = "auto"  # or lbfgs, gd, adam or sgd
    lam: float | None = None  # the strength of the L2 penalty
    max_iter: int | None = None  # iterations, or epochs; disables the default tol
    tol: float | None = None  # the minimum relative decrease of the cost over ten iterations
    settings: dict[str, Any] = field(default_factory=dict)  # further keywords of `minimize`
    default_max_iter: int | None = None  # an iteration limit that keeps the default tol
    allow_search: bool = True  # whether a missing lam may come from the regularization path
    refit_fraction: float = 1.0  # of the path's iterations, for the final run if the path overfits
    allow_row_space: bool = False  # whether wide data may be solved in its row space

    def __post_init__(self) -> None:
        checks.check_name("solver", self.solver, ("auto", *METHODS))
        if self.lam is not None:
            checks.check_number("lam", self.lam)
        if self.max_iter is not None:
            checks.check_count("max_iter", self.max_iter)
        if self.tol is not None:
            checks.check_number("tol", self.tol)


@dataclass(frozen=True)
class TrainConfig:
    read: ReadConfig = field(default_factory=ReadConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    solver: SolverConfig = field(default_factory=SolverConfig)
    seed: int = 0  # for the initialization, the splits and the minibatches; equal on all ranks
    warm_start: Model | None = None  # a model to train further
    backend: str | Backend = "auto"  # or cpu, cuda or cuda:N
    dtype: Any = None  # float32, the default, or float64
    precision: str = "float32"  # or tf32, for matrix products on a GPU
    communicator: Communicator = field(default_factory=Communicator)

    def __post_init__(self) -> None:
        checks.check_count("seed", self.seed, minimum=0)
        if self.warm_start:
            self._validate_warm_start(self.warm_start)
        read = self.read
        if (self.warm_start or read.encoding) and (
            read.ignore or read.categorical or read.date_order
        ):
            raise ValueError(
                "warm_start and encoding determine the columns; omit ignore, categorical and "
                "date_order"
            )

    @property
    def working_dtype(self) -> np.dtype[Any]:
        if self.warm_start:
            return self.warm_start.params.dtype
        return resolve_working_dtype(None, np.float32 if self.dtype is None else self.dtype)

    def _validate_warm_start(self, model: Model) -> None:
        """Raise for a parameter that conflicts with the model, and so would be ignored."""
        read, dtype, scaler = self.read, self.dtype, model.scaler
        general_task = "regression" if model.task == "regression" else "classification"
        labels = to_numpy(read.classes) if hasattr(read.classes, "__dlpack__") else read.classes
        model_labels = () if model.targets.classes is None else model.targets.classes.tolist()
        conflicts = {
            "task": read.task not in ("auto", general_task, model.task),
            "classes": labels is not None and set(labels) != set(model_labels),
            "positive": read.positive is not None
            and model.targets.find_positive_index(read.positive) != model.targets.positive_index,
            "loss": read.loss not in (None, model.loss),
            "scale": not self.model.scale and (scaler.shift.any() or (scaler.scale != 1).any()),
            "dtype": dtype is not None and resolve_working_dtype(None, dtype) != model.params.dtype,
            "encoding": read.encoding not in (None, model.encoding),
            "knots": self.model.knots is not None,
            "members": self.model.members not in (None, model.members),
        }
        for name, has_conflict in conflicts.items():
            if has_conflict:
                raise ValueError(f"warm_start keeps the model's own {name}; omit {name}")


def reject_unused(requirement: str, is_met: bool, **arguments: Any) -> None:
    """Raise for each argument that is not None, unless the requirement for using it is met."""
    for name, value in arguments.items():
        if value is not None and not is_met:
            raise ValueError(f"{name} requires {requirement}; add that, or omit {name}")
