"""gpubp and its peers on a table. Each `fit_*` takes a Split and returns a predict function."""

import gpubp

_MAX_TREE_CATEGORIES = 255  # HistGradientBoosting's limit


def _find_text_columns(frame):
    return [name for name in frame if frame[name].dtype.kind not in "biuf"]


def _get_predict_method(model, split):
    return model.predict if split.regression else model.predict_proba


def fit_gpubp(split):
    task = "regression" if split.regression else "auto"
    return _get_predict_method(gpubp.train(split.X, split.y, task=task, backend="cpu"), split)


def fit_catboost(split, threads=-1):
    """Fit CatBoost with its defaults and its native categorical features."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    text_columns = _find_text_columns(split.X)

    def impute_text(frame):
        return frame.fillna(dict.fromkeys(text_columns, "missing"))

    estimator_class = CatBoostRegressor if split.regression else CatBoostClassifier
    model = estimator_class(
        cat_features=text_columns, thread_count=threads, verbose=0, allow_writing_files=False
    )
    model.fit(impute_text(split.X), split.y)
    return lambda frame: _get_predict_method(model, split)(impute_text(frame))


def fit_hist_gradient_boosting(split):
    """Fit with early stopping and a learning rate of 0.05, which outperforms the defaults."""
    from sklearn import compose, ensemble, pipeline, preprocessing

    text_columns = _find_text_columns(split.X)
    encoder = preprocessing.OrdinalEncoder(
        handle_unknown="use_encoded_value",
        unknown_value=-1,
        max_categories=_MAX_TREE_CATEGORIES - 1,
    )
    estimator_class = ensemble.HistGradientBoostingClassifier
    if split.regression:
        estimator_class = ensemble.HistGradientBoostingRegressor
    trees = estimator_class(
        learning_rate=0.05,
        max_iter=1000,
        early_stopping=True,
        random_state=0,
        categorical_features=list(range(len(text_columns))) or None,
    )
    transformer = compose.make_column_transformer((encoder, text_columns), remainder="passthrough")
    return _get_predict_method(
        pipeline.make_pipeline(transformer, trees).fit(split.X, split.y), split
    )


def _fit_on_standardized_inputs(model, split):
    from sklearn import compose, impute, pipeline, preprocessing

    transformer = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), _find_text_columns(split.X)),
        remainder=pipeline.make_pipeline(
            impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler()
        ),
        sparse_threshold=0,
    )
    return _get_predict_method(
        pipeline.make_pipeline(transformer, model).fit(split.X, split.y), split
    )


def fit_linear(split):
    """Fit ridge or logistic regression, with the penalty chosen by cross-validation."""
    import numpy as np
    from sklearn import linear_model

    if split.regression:
        return _fit_on_standardized_inputs(linear_model.RidgeCV(np.logspace(-2, 4, 13)), split)
    model = linear_model.LogisticRegressionCV(
        Cs=np.logspace(-3, 2, 6), cv=3, scoring="neg_log_loss", max_iter=200
    )
    return _fit_on_standardized_inputs(model, split)


def fit_sklearn_mlp(split):
    """Fit with the defaults, plus early stopping and standardized targets."""
    from sklearn import compose, neural_network, preprocessing

    if not split.regression:
        model = neural_network.MLPClassifier(early_stopping=True, random_state=0)
        return _fit_on_standardized_inputs(model, split)
    model = compose.TransformedTargetRegressor(
        neural_network.MLPRegressor(early_stopping=True, random_state=0),
        transformer=preprocessing.StandardScaler(),
    )
    return _fit_on_standardized_inputs(model, split)


MODELS = {
    "gpubp": fit_gpubp,
    "CatBoost": fit_catboost,
    "HistGradientBoosting": fit_hist_gradient_boosting,
    "linear": fit_linear,
    "scikit-learn's MLP": fit_sklearn_mlp,
}
