import numpy as np

import gpubp
from tests.preprocessing.test_cross_fitting import FRAME, NOISE_COLUMNS, USERS, Y


def test_hashed_encoders_are_independent_of_the_rank_count(mpi, tmp_path):
    FRAME.assign(**NOISE_COLUMNS, store=USERS // 3, y=Y).to_csv(tmp_path / "data.csv", index=False)
    arguments = "-m", "gpubp", "train", tmp_path / "data.csv", "--max-iter", 5, "--mpi", "--out"
    for rank_count in (1, 3):
        job = mpi.run(rank_count, *arguments, tmp_path / f"{rank_count}")
        assert job.returncode == 0, job.stderr
    expected, actual = gpubp.load(tmp_path / "1"), gpubp.load(tmp_path / "3")
    assert actual.encoding.has_same_schema(expected.encoding)
    assert "user (score 1)" in actual.encoding.input_names
    np.testing.assert_allclose(actual.history.cost, expected.history.cost, rtol=1e-3)
