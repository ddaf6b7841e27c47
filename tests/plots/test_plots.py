import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import gpubp
from gpubp import plots
from gpubp.model.ensemble import merge_members
from gpubp.model.history import History
from tests.models import Z, make_random_model

pyplot = pytest.importorskip("matplotlib.pyplot")
MATHTEXT_LABELS = ["$a^$", "_b", r"$\nonsense$"]  # the first and last are errors as mathtext


@pytest.fixture(autouse=True)
def close_figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def X():
    return np.random.default_rng(0).normal(size=(120, 4))


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def test_importing_plots_does_not_load_matplotlib():
    code = "import sys, gpubp; gpubp.plots.digits; assert 'matplotlib' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_images_have_the_correct_orientation_and_axes():
    image, ax = np.arange(6.0).reshape(2, 3), pyplot.subplots()[1]
    assert plots.digits(image.ravel("F"), ax, shape=(2, 3)) is ax
    for drawn in (
        ax,
        plots.digits(image[None]),
        plots.hidden_units([[99, *image.ravel()]], shape=(2, 3), order="C"),
    ):
        np.testing.assert_allclose(drawn.images[0].get_array(), image / 5)


def test_digits_samples_rows_and_rejects_non_square_widths(digits):
    assert plots.digits(digits[0]).images[0].get_array().shape == (209, 209)
    with pytest.raises(ValueError, match="7 inputs do not make a square image"):
        plots.digits(np.ones((2, 7)))


def test_learning_curves_show_the_history(X):
    model = gpubp.train(X, X[:, 0] > 0, 4, validation=0.2)
    cost, validation, best_iteration = plots.learning_curves(model).lines
    assert list(cost.get_ydata()) == model.history.cost
    assert list(validation.get_ydata()) == model.history.validation_loss
    assert best_iteration.get_xdata()[0] == model.history.best_iteration


def test_validation_curve_shows_the_regularization_path():
    model = make_random_model("regression", "piecewise")
    with pytest.raises(ValueError, match="no search over lam"):
        plots.validation_curve(model)
    path = [{"lam": 9 / 3**k, "loss": 1 + k % 2, "training_loss": 1 - k / 9} for k in range(3)]
    ax = plots.validation_curve(replace(model, history=History({"lam": 2}, path=path)))
    held_out, training, selected_lam = ax.lines
    assert held_out.get_xydata().tolist() == [[9, 1], [3, 2], [1, 1]]
    assert training.get_ydata()[1] == 1 - 1 / 9 and selected_lam.get_xdata()[0] == 2


def test_importance_puts_the_largest_bar_on_top(tmp_path):
    ax = plots.importance(dict(zip(MATHTEXT_LABELS, [0.2, -0.1, 0.7], strict=True)))
    plots.save(ax, tmp_path / "i.png")
    assert [bar.get_width() for bar in ax.patches] == [0.7, 0.2, -0.1] and ax.yaxis_inverted()
    assert get_texts(ax.get_yticklabels()) == [MATHTEXT_LABELS[2], *MATHTEXT_LABELS[:2]]
    assert len(plots.importance({str(n): n for n in range(400)}).patches) == 25


def test_hidden_units_show_mean_slopes_of_a_piecewise_linear_encoding():
    model = make_random_model("regression", "piecewise", X=Z)
    Theta1 = merge_members(model.get_member_thetas())[0]
    low, high = model.scaler.training_range
    convert = model.scaler.make_converter(gpubp.get_backend("cpu"), np.float64)
    differences = (convert(np.where(np.eye(4), high, low)) - convert(low[None])) @ Theta1[:, 1:].T
    expected = plots.hidden_units(np.insert(differences.T / (high - low), 0, 0, axis=1))
    drawn = plots.hidden_units(model)
    np.testing.assert_allclose(drawn.images[0].get_array(), expected.images[0].get_array())


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf", "jpg", "webp", "tif", "eps"])
def test_save_overwrites_only_an_image(suffix, tmp_path):
    ax, path = pyplot.subplots(figsize=(1, 1))[1], tmp_path / f"p.{suffix}"
    plots.save(ax, path)
    plots.check_output(path)
    path.write_text("a,b")
    with pytest.raises(FileExistsError, match="is not an image"):
        plots.save(ax, path)


def test_confusion_matrix_rows_are_true_classes_and_labels_are_not_mathtext(X, tmp_path):
    model = gpubp.Model.from_thetas([np.eye(3, 5, 1)], MATHTEXT_LABELS)
    y = model.predict(X)
    y[:7] = MATHTEXT_LABELS[0]
    evaluation = gpubp.evaluate(model, X, y)
    ax = plots.confusion_matrix(evaluation)
    plots.save(ax, tmp_path / "c.png")
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")
    assert get_texts(ax.get_yticklabels()) == MATHTEXT_LABELS
    for text in ax.texts:
        column, row = text.get_position()
        assert int(text.get_text() or 0) == evaluation.figures["confusion"][row][column]


def test_multilabel_confusion_counts_four_outcomes(X):
    model, Y = gpubp.Model.from_thetas([np.eye(2, 5, 1)], multilabel=True), X[:, :2] > X[:, 2:]
    ax, predicted = plots.confusion_matrix(gpubp.evaluate(model, X, Y)), X[:, :2] > 0
    outcomes = [Y & predicted, Y & ~predicted, ~Y & predicted, ~Y & ~predicted]
    assert list(map(int, get_texts(ax.texts))) == list(np.sum(outcomes, axis=1).T.flat)


@pytest.mark.parametrize("classes", [500, 2100])
def test_many_classes_are_summarised(X, classes):
    model = gpubp.Model.from_thetas([np.random.default_rng(0).normal(size=(classes, 5))])
    ax = plots.confusion_matrix(gpubp.evaluate(model, X, model.predict(X)))
    assert not ax.texts
    assert len(ax.images[0].get_array()) <= 200 if classes == 500 else len(ax.patches) == 20


def test_residuals_are_plotted_against_predictions(X, tmp_path):
    evaluation = gpubp.evaluate(gpubp.train(X, X[:, 0], 4), X, X[:, 0])
    expected = np.column_stack([evaluation.predicted, evaluation.actual - evaluation.predicted])
    np.testing.assert_allclose(plots.residuals(evaluation).collections[0].get_offsets(), expected)
    with pytest.raises(ValueError, match="no confusion matrix"):
        plots.confusion_matrix(evaluation)
    model = gpubp.train(X, X[:, :3], 4, target_names=MATHTEXT_LABELS)
    plots.save(ax := plots.residuals(gpubp.evaluate(model, X, X[:, :3])), tmp_path / "r.svg")
    assert get_texts(ax.get_legend().get_texts()) == MATHTEXT_LABELS


def test_unknown_format_and_missing_extra(monkeypatch):
    with pytest.raises(ValueError, match=r"a\.txt has no image format's suffix; end it with \.png"):
        plots.check_output("a.txt")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="extra 'plot'"):
        plots.check_output("a.PNG")
