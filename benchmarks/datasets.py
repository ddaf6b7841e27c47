"""Public data sets that ship in scikit-learn, statsmodels, mlxtend and plotnine, as matrices."""

from importlib import import_module

import numpy as np

import gpubp


def _load_sklearn(name):
    return getattr(import_module("sklearn.datasets"), f"load_{name}")(return_X_y=True)


def _load_mlxtend(name):
    X, y = getattr(import_module("mlxtend.data"), f"{name}_data")()
    return X[:, np.isfinite(X).all(axis=0)], y


def _encode_frame(frame, target):
    import pandas as pd

    frame = frame.dropna()
    return pd.get_dummies(frame.drop(columns=target)).to_numpy(float), np.asarray(frame[target])


def _load_statsmodels(name):
    return import_module(f"statsmodels.datasets.{name}").load_pandas().data


def _load_plotnine(name):
    return getattr(import_module("plotnine.data"), name)


def _load_affairs():
    X, y = _encode_frame(_load_statsmodels("fair"), "affairs")
    return X, y > 0


CLASSIFICATION = {
    "iris": lambda: _load_sklearn("iris"),
    "wine": lambda: _load_sklearn("wine"),
    "penguins (sex)": lambda: _encode_frame(_load_plotnine("penguins"), "sex"),
    "breast cancer": lambda: _load_sklearn("breast_cancer"),
    "election 1996": lambda: _encode_frame(_load_statsmodels("anes96"), "vote"),
    "8x8 digits": lambda: _load_sklearn("digits"),
    "exercise 4": gpubp.load_digits,
    "affairs": _load_affairs,
}
REGRESSION = {
    "auto mpg": lambda: _load_mlxtend("autompg"),
    "diabetes": lambda: _load_sklearn("diabetes"),
    "health insurance": lambda: _encode_frame(_load_statsmodels("randhie"), "mdvis"),
    "diamonds": lambda: _encode_frame(_load_plotnine("diamonds"), "price"),
}
