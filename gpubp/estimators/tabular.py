"""`gpubp.TabularClassifier` and `gpubp.TabularRegressor`: `train` as scikit-learn estimators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from gpubp.estimators.parameters import resolve_seed
from gpubp.estimators.validation import validate_targets
from gpubp.model.model import Model
from gpubp.preprocessing.frames import is_frame, wrap_matrix
from gpubp.preprocessing.table import Names
from gpubp.training.train import train
from gpubp.utils.arrays import Array


@dataclass(eq=False, repr=False, kw_only=True)
class BaseTabular(BaseEstimator):  # type: ignore[misc]
    """Each parameter is the keyword of `train` with that name; `random_state` is its `seed`."""

    hidden: Sequence[int] | int | None = None
    members: int | None = None
    knots: int | None = None
    activation: str | None = None
    loss: str | None = None
    lam: float | None = None
    solver: str = "auto"
    max_iter: int | None = None
    time_limit: float | None = None
    ignore: Names = ()
    categorical: Names = ()
    date_order: str | None = None
    groups: str | None = None
    time: str | None = None
    backend: str = "auto"
    random_state: int | np.random.RandomState | None = 0
    verbose: bool | None = None

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}  # like GroupKFold

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on a data frame or an array, which may have text, dates and missing values.

        `groups`, of shape (row_count,), is for groups that are not a column of X.
        """
        if groups is not None and self.groups is not None:
            raise ValueError(f"fit received groups, but groups={self.groups!r} is set; omit one")
        table = self._validate_table(X, reset=True)
        name = getattr(y, "name", None)
        y = column_or_1d(validate_targets(self, y, table.shape[0]))
        assert_all_finite(y, input_name="y")
        keywords = self.get_params(deep=False) | self._get_task_keywords(y)
        keywords["groups"] = self.groups if groups is None else groups
        keywords["seed"] = resolve_seed(keywords.pop("random_state"))
        keywords["target_names"] = [name] if isinstance(name, str) else None
        self.model_ = train(table, y, sample_weight=sample_weight, **keywords)
        self.n_iter_ = len(self.model_.history.cost)
        return self

    def predict(self, X: Any) -> Array:
        """Return a label or a value for each row of X."""
        return self._get_model().predict(self._validate_table(X))

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _get_task_keywords(self, y: Array) -> dict[str, Any]:
        raise NotImplementedError

    def _get_model(self) -> Model:
        check_is_fitted(self)
        return self.model_

    def _validate_table(self, X: Any, reset: bool = False) -> Any:
        """Return a frame unchanged, and an array as a table, whose missing values are imputed."""
        if not is_frame(X):
            dtype = object if isinstance(X, list | tuple) else None  # keeps numbers beside text
            X = check_array(X, dtype=dtype, ensure_all_finite=False, estimator=self, input_name="X")
        validate_data(self, X, reset=reset, skip_check_array=True)
        return X if is_frame(X) else wrap_matrix(X)


@dataclass(eq=False, repr=False, kw_only=True)
class TabularClassifier(ClassifierMixin, BaseTabular):  # type: ignore[misc]
    """The classifier of `gpubp.train`, on raw tables.

    The parameters are keywords of `train`, with `random_state` for `seed`. `model_` is the fitted
    `gpubp.Model`. See docs/scikit-learn.md.
    """

    class_weight: Any = None
    positive: Any = None

    @property
    def classes_(self) -> Array:
        return self._get_model().classes

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each of `classes_` for each row of X."""
        return self._get_model().predict_proba(self._validate_table(X))

    def _get_task_keywords(self, y: Array) -> dict[str, Any]:
        check_classification_targets(y)
        return {"task": "classification", "classes": np.unique(y)}  # "NA" is a label too


@dataclass(eq=False, repr=False, kw_only=True)
class TabularRegressor(RegressorMixin, BaseTabular):  # type: ignore[misc]
    """The regressor of `gpubp.train`, on raw tables.

    The parameters are keywords of `train`, with `random_state` for `seed`. `model_` is the fitted
    `gpubp.Model`. See docs/scikit-learn.md.
    """

    def _get_task_keywords(self, y: Array) -> dict[str, Any]:
        return {"task": "regression"}
