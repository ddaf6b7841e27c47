"""The .mat export of a wide piecewise-linear encoding."""

import numpy as np
import scipy.io
import scipy.sparse
from click.testing import CliRunner

import gpubp
from gpubp.cli import group


def test_wide_encoding_is_exported_as_a_sparse_theta(tmp_path):
    X = np.random.default_rng(0).random((60, 400))
    table = {f"x{j}": column for j, column in enumerate(X.T)}
    model = gpubp.train(table, 3 * X[:, 0], hidden=4, knots=8, members=2, lam=1, max_iter=5)
    model.save(tmp_path / "model")
    gpubp.export(model, tmp_path / "library.mat")
    CliRunner().invoke(group, ["export", str(tmp_path / "model"), str(tmp_path / "command.mat")])
    for path in (tmp_path / "library.mat", tmp_path / "command.mat"):
        assert path.stat().st_size < model.thetas[0].nbytes / 10
        Theta1 = scipy.io.loadmat(path, spmatrix=False)["Theta1"]
        np.testing.assert_array_equal(Theta1.toarray(), model.thetas[0])
        np.testing.assert_allclose(gpubp.load(path).predict(table), model.predict(table), atol=1e-4)
