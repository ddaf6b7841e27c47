"""From X and y to a split dataset: read, split, fit the preprocessor, encode."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from gpubp.backends import get_backend
from gpubp.backends.host import is_on_gpu
from gpubp.data.dataset import Dataset, sample_rows
from gpubp.data.keys import (
    MISSING_HASH,
    RowKeys,
    check_keys,
    read_groups,
    read_times,
    select_key_column,
)
from gpubp.data.rows import Rows, as_matrix, check_finite, estimate_sparse_cost
from gpubp.data.splitter import MIN_FOLD_COUNT, Split, Splitter
from gpubp.data.structure import RowSample
from gpubp.data.weights import apply_class_weights, compute_class_weights
from gpubp.distributed.communicator import Communicator
from gpubp.io.read import Data, is_dataset, is_target_name, read_examples
from gpubp.model.moments import Moments, compute_moments
from gpubp.model.target_outliers import exclude_outliers
from gpubp.model.targets import Targets, as_targets
from gpubp.model.task_inference import infer_targets
from gpubp.model.weight_column import read_sample_weights
from gpubp.objective.arguments import validate_sample_weights
from gpubp.preprocessing.cross_fitting import CrossFitter, Sample
from gpubp.preprocessing.frames import wrap_matrix
from gpubp.preprocessing.labels import match_target_columns
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.preprocessing.table import Names, Table, to_names
from gpubp.training import defaults
from gpubp.training.checkpoint import Checkpointer
from gpubp.training.config import TrainConfig, reject_unused
from gpubp.utils import checks
from gpubp.utils.arrays import Array, DType


@dataclass(frozen=True)
class Examples:
    """One MPI rank's rows before they are split and encoded."""

    X: Any  # a `Table` or a matrix
    y: Array  # labels or numbers
    weights: Any  # shape (row_count,), or None
    targets: Targets
    fit_preprocessor: Callable[[Examples, CrossFitter], Preprocessor]
    keys: RowKeys | None = None  # None detects groups
    test_mask: Array | None = None  # True marks a test row; None leaves that to the splitter
    positive: Any = None  # the requested positive class
    calibrates_intervals: bool = False  # if the task is a regression


@dataclass(frozen=True)
class SplitDataset:
    """The training, validation and test sets, and how their columns were encoded."""

    training: Dataset
    validation: Dataset | None  # selects lam and the best iteration
    test: Dataset | None  # used only for the metrics of the final model
    sources: tuple[Dataset, ...]  # the caller's datasets, before the split
    split: Split
    preprocessor: Preprocessor
    targets: Targets
    communicator: Communicator
    row_count: int  # of the training set, over all ranks
    total_weight: float  # of the same rows; m in the formulas
    sparse_cost: float  # of a product with X, relative to a dense product
    examples: Examples
    sample: RowSample | None  # None if the caller gave only groups, or a validation set
    class_weights: Array | None = None
    has_final_inputs: bool = True  # whether X has the raw inputs of the model that `train` returns
    _input_moments: dict[DType, Moments] = field(default_factory=dict, init=False, repr=False)

    def get_input_moments(self, dtype: DType = np.float64) -> Moments:
        """Return the cached column statistics of the training set, for a working dtype."""
        # Only 1-byte inputs are accumulated in the working dtype. All ranks need the same key.
        has_bytes = any(self.communicator.allgather(self.training.X.stored.dtype.itemsize == 1))
        key = np.dtype(dtype if has_bytes else np.float64)
        if key not in self._input_moments:
            self._input_moments[key] = compute_input_moments(self.training, self.communicator, key)
        return self._input_moments[key]

    @cached_property
    def target_moments(self) -> Moments:
        """The column statistics of a regression's training targets."""
        y, weights = self.training.y, self.training.weights
        return compute_moments(Rows(y), weights, get_backend("cpu"), self.communicator)

    @cached_property
    def target_mean(self) -> Array:
        """The mean of the network's unscaled Y over the training set."""
        y, weights = self.training.y, self.training.weights
        if self.targets.task == "multiclass":
            total = np.bincount(y[:, 0], weights, self.targets.width)
        else:
            total = y.sum(axis=0, dtype=float) if weights is None else weights @ y
        return np.sum(self.communicator.allgather(total), axis=0) / self.total_weight


def compute_input_moments(
    dataset: Dataset, communicator: Communicator, dtype: DType = np.float64
) -> Moments:
    """Reduce on the device that holds X: a GPU would first have to compile each operation."""
    matrix = dataset.X.stored
    backend = communicator.select_backend(matrix, "cuda" if is_on_gpu(matrix) else "cpu")
    return compute_moments(dataset.X, dataset.weights, backend, communicator, dtype)


def load_dataset(
    X: Any, y: Any, config: TrainConfig, checkpointer: Checkpointer | None = None
) -> SplitDataset:
    """Build a dataset from a table, a matrix or a path, inferring the task and the column types."""
    read, warm_start, communicator = config.read, config.warm_start, config.communicator
    fitted = warm_start.encoding if warm_start else read.encoding
    row_arguments = {"sample_weight": read.sample_weight, "groups": read.groups, "time": read.time}
    checks.check_same_index({"X": X, "y": y} | row_arguments)
    if is_dataset(read.validation):
        is_named = is_target_name(y)
        reject_unused("a column name as y, or a pair (X, y)", is_named, validation=read.validation)
        config = replace(config, read=replace(read, validation=(read.validation, y)))
    classes = warm_start.classes if warm_start else read.classes
    roles = resolve_column_roles(
        read.ignore, read.categorical, read.groups, read.time, read.sample_weight
    )
    data = read_examples(X, y, fitted, **roles, classes=classes)
    names = max(communicator.allgather(data.X.names if isinstance(data.X, Table) else ()))
    if names and data.X.shape == (0, 0):  # a rank without rows need not know the columns
        data.X = wrap_matrix(np.empty((0, len(names))), names)
    y, targets = _resolve_targets(data, config)
    weights = _read_weights(data, config, fitted)
    keys = _read_keys(data, config)
    target_names = tuple(read.target_names or data.target_names or ())

    def fit_preprocessor(examples: Examples, cross_fitter: CrossFitter) -> Preprocessor:
        if fitted:
            fitted.refit_scores(examples.X, cross_fitter)
        preprocessor = fitted or Preprocessor.fit(
            examples.X,
            derive_features=config.model.hidden is None or bool(config.model.knots),
            ignore=read.excluded_columns,
            categorical=read.categorical,
            y=examples.y,
            target_names=target_names,
            gather=communicator.allgather,
            date_order=read.date_order,
            cross_fitter=cross_fitter,
        )
        if checkpointer and examples.test_mask is None:
            return checkpointer.restore_preprocessor(preprocessor)
        return preprocessor

    examples = Examples(data.X, y, weights, targets, fit_preprocessor, keys)
    examples = replace(examples, positive=read.positive, calibrates_intervals=True)
    return build_dataset(examples, config)


def resolve_column_roles(
    ignore: Names, categorical: Names, groups: Any, time: Any, sample_weight: Any
) -> dict[str, Any]:
    """Return `ignore` and `categorical` for a reader, which must keep the groups verbatim."""
    names = [key for key in (groups, time, sample_weight) if isinstance(key, str)]
    return {
        "ignore": [name for name in to_names(ignore) if name not in names],
        "categorical": [*to_names(categorical), *[groups] * isinstance(groups, str)],
    }


def _read_weights(data: Data, config: TrainConfig, fitted: Preprocessor | None) -> Array | None:
    """Return the sample weights. A column of them must be neither a target nor an input."""
    if isinstance(value := config.read.sample_weight, str):
        if value in (config.read.target_names or data.target_names or ()):
            raise ValueError(f"sample_weight={value!r} is the target; name another column")
        if fitted and value in fitted.input_slices:
            raise ValueError(f"sample_weight={value!r} is an input of the model; give an array")
    return read_sample_weights(data, value)


def _read_keys(data: Data, config: TrainConfig) -> RowKeys | None:
    """Return the keys of `groups` and `time`; None if neither is given."""
    read, communicator, keys, scopes = config.read, config.communicator, {}, []
    for parameter, value in {"groups": read.groups, "time": read.time}.items():
        if value is None:
            continue
        if _is_separate_dataset(read.validation):
            raise ValueError(
                f"{parameter} has no effect with a separate validation set; omit one of the two"
            )
        if isinstance(value, str) and value in (read.target_names or data.target_names or ()):
            raise ValueError(f"{parameter}={value!r} is the target; name another column")
        column = select_key_column(parameter, value, data.X, data.labelled)
        if parameter == "groups":
            keys[parameter] = key = read_groups(column)
            is_invalid, adjective, noun = key == MISSING_HASH, "new", "groups"
        else:
            keys[parameter] = key = read_times(column, read.date_order, communicator)
            is_invalid, adjective, noun = np.isnan(key), "later", "times"
        check_keys(parameter, column, key, is_invalid, communicator)
        noun = f"values of {column.names[0]!r}" if isinstance(value, str) else noun
        scopes.append(f"{adjective} {noun}")
    return RowKeys(**keys, scope=" and ".join(scopes)) if keys else None


def _resolve_targets(data: Data, config: TrainConfig) -> tuple[Array, Targets]:
    """Return y, with its columns in the order of the model's targets, and their encoder."""
    read, communicator = config.read, config.communicator
    y = _validate_targets(data.X, data.y, communicator)
    names = tuple(read.target_names or data.target_names or ()) or None
    if names and sorted(names) == sorted(data.target_names or ()):
        y = match_target_columns(y, data.target_names, names)
    if config.warm_start:
        targets = config.warm_start.targets
        y = match_target_columns(y, names, targets.names)
    else:
        targets = infer_targets(y, read.task, read.classes, names, communicator, read.loss)
        labels = None if targets.classes is None else targets.classes.tolist()
        reject_unused("a classification task", labels is not None, classes=read.classes)
        communicator.check_consistent({"classes": labels, "targets": y.ndim > 1 and names})
    return (targets.encode_elements(y) if targets.classes is None else y), targets


def build_dataset(examples: Examples, config: TrainConfig) -> SplitDataset:
    """Weight and split the rows, then fit the preprocessor and encode X."""
    communicator, validation, targets = (
        config.communicator,
        config.read.validation,
        examples.targets,
    )
    weights, _ = validate_sample_weights(examples.weights, len(examples.y), communicator)
    y = targets.encode(examples.y)
    if examples.test_mask is None and not config.warm_start:  # otherwise it is already selected
        targets = targets.select_positive(examples.positive, y, communicator)
    class_weights = _resolve_class_weights(config, targets, y, weights)
    y, weights = _weight_rows(y, weights, class_weights, targets, config)
    sample = _make_row_sample(examples, y, config)
    keys = examples.keys
    get_keys = cache(sample.detect_groups) if sample and not keys else lambda: keys or RowKeys()
    splitter = replace(_make_splitter(config, targets, len(y)), get_keys=get_keys)
    split = splitter.split_rows(y, weights, examples.test_mask)

    make_sample = partial(_sample_training_rows, split, y, weights, targets, config)
    cross_fitter = CrossFitter(make_sample, communicator.allgather, communicator.rank)
    preprocessor = examples.fit_preprocessor(examples, cross_fitter)
    matrix = _encode_inputs(examples.X, preprocessor, communicator)
    cross_fitter.write_inputs(matrix, preprocessor.column_encoders)
    sources = [Dataset.from_matrix(matrix, y, weights)]
    training = sources[0].select_rows(split.training_rows)
    holdout = None if split.holdout_rows is None else sources[0].select_rows(split.holdout_rows)
    if _is_separate_dataset(validation):
        holdout = _read_validation_set(config, preprocessor, targets, class_weights)
        sources.append(holdout)

    row_count, total_weight = training.compute_size(communicator)
    return SplitDataset(
        training=training,
        validation=None if validation is None else holdout,
        test=holdout if validation is None else None,
        sources=tuple(sources),
        split=split,
        preprocessor=preprocessor,
        targets=targets,
        communicator=communicator,
        row_count=row_count,
        total_weight=total_weight,
        sparse_cost=max(communicator.allgather(estimate_sparse_cost(training.X.stored))),
        examples=replace(examples, targets=targets),
        sample=sample,
        class_weights=class_weights,
        has_final_inputs=examples.test_mask is None,
    )


def _read_validation_set(
    config: TrainConfig, preprocessor: Preprocessor, targets: Targets, class_weights: Array | None
) -> Dataset:
    """Encode the separate validation set. It has sample weights if those are a column."""
    read, communicator = config.read, config.communicator
    pair: Any = read.validation(preprocessor) if callable(read.validation) else read.validation
    data = read_examples(pair[0], pair[1], preprocessor, classes=targets.classes)
    X = _encode_inputs(data.X, preprocessor, communicator)
    y = _validate_targets(X, data.y, communicator)
    y = targets.encode(match_target_columns(y, data.target_names, targets.names))
    weights = None
    if isinstance(read.sample_weight, str):
        weights = read_sample_weights(data, read.sample_weight)
    return Dataset.from_matrix(X, *_weight_rows(y, weights, class_weights, targets, config))


def _make_row_sample(examples: Examples, y: Array, config: TrainConfig) -> RowSample | None:
    """Return the sample for detecting related rows and for scoring the latest ones."""
    if (examples.keys and examples.keys.time is None) or _is_separate_dataset(
        config.read.validation
    ):
        return None
    X = examples.X
    if isinstance(X, Table):
        excluded = X.get_indices(config.read.excluded_columns, "to ignore")
        X = X.select_columns([index for index in range(len(X.names)) if index not in excluded])
    else:
        X = as_matrix("X", X)
    rows = sample_rows(len(y), None, defaults.MAX_SEARCH_ROWS, config.seed, config.communicator)
    return RowSample(X, y, rows, examples.targets.classes is None, config.communicator)


def _weight_rows(
    y: Array,
    weights: Array | None,
    class_weights: Array | None,
    targets: Targets,
    config: TrainConfig,
) -> tuple[Array, Array | None]:
    """Apply the class weights or, for a regression with the default loss, exclude outliers."""
    if targets.classes is None and config.read.loss is None:
        return exclude_outliers(y, weights, config.communicator)
    return y, apply_class_weights(class_weights, y, weights)


def _sample_training_rows(
    split: Split,
    y: Array,
    weights: Array | None,
    targets: Targets,
    config: TrainConfig,
    max_rows: int,
) -> Sample:
    """Sample rows for the cross-fitted encoders."""
    rows = np.arange(len(y)) if split.training_rows is None else split.training_rows
    training_weights = None if weights is None else weights[rows]
    sampled = sample_rows(len(rows), training_weights, max_rows, config.seed, config.communicator)
    sampled = np.arange(len(rows)) if sampled is None else sampled
    rows, masks = rows[sampled], split.make_encoder_masks(sampled)
    class_count = targets.width if targets.task == "multiclass" else 0
    row_weights = np.ones(len(rows)) if weights is None else weights[rows]
    return Sample(rows, y[rows], class_count, row_weights, masks)


def _is_separate_dataset(validation: Any) -> bool:
    return callable(validation) or (isinstance(validation, tuple | list) and len(validation) == 2)


def _make_splitter(config: TrainConfig, targets: Targets, local_row_count: int) -> Splitter:
    validation, solver, fraction = config.read.validation, config.solver, None
    overrides = config.model.hidden, solver.lam, solver.max_iter, validation, config.warm_start
    if all(value is None for value in overrides):
        _, row_count = config.communicator.locate_rows(local_row_count)
        fraction = defaults.compute_test_fraction(row_count)
    elif validation is not None and not _is_separate_dataset(validation):
        fraction = checks.check_number("validation", validation, positive=True, below=1)
    return Splitter(
        stratify=targets.one_class_per_row,
        seed=config.seed,
        communicator=config.communicator,
        max_fold_rows=defaults.MAX_SEARCH_ROWS,
        fold_count=max(config.model.members or 0, MIN_FOLD_COUNT),  # a fold for each member
        holdout_fraction=fraction,
        is_holdout_optional=validation is None,
    )


def _resolve_class_weights(
    config: TrainConfig, targets: Targets, y: Array, weights: Array | None
) -> Array | None:
    if (class_weight := config.read.class_weight) is None:
        return None
    if not targets.one_class_per_row:
        raise ValueError(
            f"class_weight requires one class per row, but the task is {targets.task}; "
            "use sample_weight"
        )
    return compute_class_weights(class_weight, targets.classes, y, weights, config.communicator)


def _validate_targets(X: Any, y: Any, communicator: Communicator) -> Array:
    """Return y as an array with as many rows as X, which must not be empty."""
    checks.check_not_empty(communicator.locate_rows(X.shape[0])[1])
    return as_targets(y, X.shape[0])


def _encode_inputs(X: Any, preprocessor: Preprocessor, communicator: Communicator) -> Any:
    """Return X as a matrix of finite numbers."""
    matrix = as_matrix("X", preprocessor.transform(X))
    check_finite("X", matrix, communicator.locate_rows(matrix.shape[0])[0])
    return matrix
