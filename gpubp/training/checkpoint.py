"""Locking, saving and resuming checkpoints: model files that also hold the training state."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from math import isclose
from pathlib import Path
from time import monotonic
from typing import Any, Self

from gpubp.backends.host import to_numpy
from gpubp.distributed.communicator import Communicator
from gpubp.model import file as model_file
from gpubp.model.model import Model
from gpubp.network import layout
from gpubp.optimize.result import Result
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.training.checkpoint_format import deserialize_state, serialize_state
from gpubp.training.early_stopping import EarlyStopping
from gpubp.utils import checks
from gpubp.utils.atomic import check_writable
from gpubp.utils.logs import log_message
from gpubp.utils.paths import PathLike, as_path

CHECKPOINT_SUFFIX = ".checkpoint"  # appended to a model's path, whose permissions it inherits
_DEFAULT_INTERVAL_SECONDS, _FIRST_SAVE_SECONDS = 10.0, 1.0
_MAX_SAVE_TIME_FRACTION = 0.05  # of the training time
_SETTING_TOLERANCE = 1e-9  # relative; a sum depends on the number of MPI ranks


def copy_result_to_host(result: Result) -> Result:
    """Return the result with no array on a GPU."""

    def copy_value(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(copy_value, value))
        return to_numpy(value) if hasattr(value, "shape") else value

    state = type(result.state)(*copy_value(result.state))
    return replace(result, params=to_numpy(result.params), state=state)


@contextmanager
def lock_checkpoint(path: Path) -> Iterator[None]:
    """Hold an exclusive, reentrant lock on a checkpoint, or raise FileExistsError."""
    import filelock

    target = path.resolve()
    lock_path = target.with_name(f".{target.name}.lock")
    lock = filelock.FileLock(lock_path, blocking=False, is_singleton=True)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its directory does not exist")
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(
            f"another run is writing {path}; wait for it to finish, or use another path"
        ) from None
    except OSError, NotImplementedError:
        pass  # a read-only directory, or one without lock support, must not prevent training
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):
                lock_path.unlink()
        lock.release()


def _read_training_cost(path: Path) -> int | None:
    """Return iterations x rows x parameters, or None if the file is not a checkpoint."""
    try:
        description, _ = model_file.read_file(path)
        job, iteration_count = description["job"], len(description["history"]["cost"])
        return iteration_count * job["training rows"] * layout.count_parameters(job["layers"])
    except OSError, ValueError, KeyError:
        return None


def delete_checkpoint(path: Path) -> None:
    """Delete the file only if it is a checkpoint."""
    if _read_training_cost(path) is not None:
        with suppress(OSError):
            path.unlink()


def _back_up_checkpoint(path: Path) -> Path:
    """Rename to NAME.old, NAME.old2 and so on, never overwriting a longer run's checkpoint."""
    cost = _read_training_cost(path)
    if cost is None:
        raise FileExistsError(f"{path} exists and is not a checkpoint")

    def can_overwrite(backup: Path) -> bool:
        backup_cost = _read_training_cost(backup) if backup.exists() else 0
        return backup_cost is not None and backup_cost <= cost

    backups = (path.with_name(f"{path.name}.old{n if n > 1 else ''}") for n in count(1))
    return path.replace(next(filter(can_overwrite, backups)))


def _find_mismatch(saved_job: dict[str, Any], job: dict[str, Any]) -> str | None:
    """Describe the first entry that differs."""
    for key, value in job.items():
        saved: Any = saved_job.get(key)
        are_floats = isinstance(saved, float) and isinstance(value, float)
        if not (
            isclose(saved, value, rel_tol=_SETTING_TOLERANCE) if are_floats else saved == value
        ):
            return "other data" if key == "data" else f"{key} {saved}, not {value}"
    return None


class Checkpointer:
    """A context manager that locks one checkpoint. Only rank 0 accesses the file.

    A write error logs a warning, and training continues.
    """

    def __init__(
        self, path: PathLike, interval: float | None, resume: bool, communicator: Communicator
    ) -> None:
        self.path, self._resume, self._communicator = as_path(path), resume, communicator
        interval = _DEFAULT_INTERVAL_SECONDS if interval is None else interval
        self._interval = checks.check_number("checkpoint_every", interval)
        self._job: dict[str, Any] = {}
        self._lock, self._next_save_time = ExitStack(), 0.0
        self._can_write, self._has_warned = communicator.rank == 0, False
        has_model_path = self.path.suffix == CHECKPOINT_SUFFIX
        self._permissions_source = self.path.with_suffix("") if has_model_path else None

    def __enter__(self) -> Self:
        self._communicator.run_on_root(
            partial(self._lock.enter_context, lock_checkpoint(self.path))
        )
        return self

    def __exit__(self, *exception: Any) -> None:
        self._lock.close()

    def restore_preprocessor(self, fitted: Preprocessor) -> Preprocessor:
        """Return the checkpoint's preprocessor if it equals `fitted` but for the imputed values.

        Their rounding depends on the number of MPI ranks, and would change the data fingerprint.
        """
        if not (self._resume and fitted.column_encoders):
            return fitted
        saved = self._communicator.run_on_root(
            lambda: Model.read(self.path).encoding if self._is_file() else fitted
        )
        return saved if saved.has_same_schema(fitted) else fitted

    def start_job(self, job: dict[str, Any]) -> tuple[Model, EarlyStopping] | None:
        """Return the saved state if resuming and the checkpoint exists."""
        self._job = job
        state = self._communicator.run_on_root(self._open_checkpoint)
        self._next_save_time = monotonic() + min(self._interval, _FIRST_SAVE_SECONDS)
        return state

    def is_save_due(self) -> bool:
        return monotonic() >= self._next_save_time

    def save_state(self, model: Model, stopping: EarlyStopping) -> None:
        start_time = monotonic()
        if self._can_write:
            description, tensors = serialize_state(model, stopping)
            description["job"] = self._job
            try:
                model_file.write_file(self.path, description, tensors, self._permissions_source)
            except OSError as error:
                self._warn_once(error)
        min_interval = (monotonic() - start_time) / _MAX_SAVE_TIME_FRACTION
        self._next_save_time = monotonic() + max(self._interval, min_interval)

    def _is_file(self) -> bool:
        return os.path.isfile(self.path)  # noqa: PTH113, since Path raises for too long a name

    def _open_checkpoint(self) -> tuple[Model, EarlyStopping] | None:
        if self._resume and self._is_file():
            return self._load_state()
        if self._resume:
            log_message(f"There is no checkpoint {self.path}, so training starts from scratch.")
        try:
            check_writable(self.path)
            if self.path.exists() and self.path.stat().st_size:
                backup = _back_up_checkpoint(self.path)
                if not (self._permissions_source and self._permissions_source.exists()):
                    self._permissions_source = backup
                log_message(f"Starting from scratch; the previous checkpoint is kept as {backup}.")
        except OSError as error:
            self._can_write = False
            self._warn_once(error)
        return None

    def _load_state(self) -> tuple[Model, EarlyStopping]:
        description, tensors = model_file.read_file(self.path)
        with model_file.wrap_parse_errors(
            self.path, "is not a checkpoint that this release can resume"
        ):
            mismatch = _find_mismatch(description["job"], self._job)
            model = Model.unpack(self.path, description, tensors)
            state = deserialize_state(model, description["run"], tensors)
        if mismatch:
            raise ValueError(
                f"{self.path} is the checkpoint of a run with {mismatch}; pass the same data and "
                "settings, or omit resume"
            )
        log_message(f"Resuming after iteration {len(model.history.cost)}.")
        return state

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            log_message(f"Training continues without a checkpoint ({error}).")
        self._has_warned = True
