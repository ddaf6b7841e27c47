"""`gpubp.MLPClassifier`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from gpubp.backends.host import to_numpy
from gpubp.distributed.communicator import Communicator
from gpubp.estimators.base import BaseMLP, check_partial_fit_support
from gpubp.estimators.validation import validate_inputs
from gpubp.model.targets import Targets
from gpubp.model.task_inference import infer_targets
from gpubp.utils.arrays import Array
from gpubp.utils.devices import use_device_of


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """A multilayer perceptron with the parameters of `sklearn.neural_network.MLPClassifier`.

    A parameter at "auto" is selected from the data. It adds `backend`, `class_weight`, `dropout`,
    `scale` and `dtype`; `model_` is the fitted `gpubp.Model`. docs/scikit-learn.md lists every
    difference.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    _: KW_ONLY
    class_weight: Any = None

    score = BaseMLP.score

    @property
    def classes_(self) -> Array:
        model = self._get_model()
        return np.arange(model.layers[-1]) if model.classes is None else model.classes

    @available_if(check_partial_fit_support)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these rows. The first call requires all `classes`."""
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"partial_fit cannot compute class_weight={self.class_weight!r} from one batch; "
                "pass a dict of weights"
            )
        if not self.__sklearn_is_fitted__():
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
            classes = to_numpy(classes)
        elif classes is not None and not np.array_equal(
            np.unique(to_numpy(classes)), self.classes_
        ):
            raise ValueError(
                f"classes={classes!r} is not the same as on the last call, {self.classes_!r}; "
                "pass the same ones, or omit classes"
            )
        return self._fit_network(X, y, sample_weight, is_partial=True, classes=classes)

    def predict(self, X: Any) -> Array:
        """Return a label, or a row of binary labels, for each row of X."""
        return self._get_model().predict(validate_inputs(self, X))

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each of `classes_` for each row of X."""
        model, X = self._get_model(), validate_inputs(self, X)
        return self._cast_output(X, model.predict_proba(X))

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`."""
        probabilities = self.predict_proba(X)
        with np.errstate(divide="ignore"), use_device_of(probabilities):
            return np.log(probabilities)  # NumPy dispatches CuPy arrays to CuPy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _infer_targets(self, y: Array, classes: Any) -> Targets:
        check_classification_targets(y)
        return infer_targets(y, "classification", classes, None, Communicator(), min_class_count=1)

    def _compute_score(self, y: Array, predicted: Array, weights: Array | None) -> float:
        kinds = {y.dtype.kind, predicted.dtype.kind}
        if y.ndim == 1 and y.shape == predicted.shape and (kinds <= set("biu") or kinds == {"U"}):
            return float(np.average(y == predicted, weights=weights))
        return float(
            accuracy_score(y, predicted, sample_weight=weights)
        )  # slower, due to validation
