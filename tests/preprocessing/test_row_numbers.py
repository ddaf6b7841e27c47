"""Row numbers are excluded, and sequential variables are not."""

import numpy as np
import pandas as pd
import pytest

import gpubp
from gpubp.io.read import read_data
from tests.io.helpers import (
    fit_on_ranks,
    fit_preprocessor,
    transform_to_dict,
    write_file,
)

RANDOM = np.random.default_rng(0)
COUNT = np.arange(1, 201)
NOISE, OTHER = RANDOM.normal(size=(2, 200))
SHUFFLED = RANDOM.permutation(200)
CLASSES = np.repeat(["cat", "dog"], 100)


@pytest.mark.parametrize(
    ("x", "y", "kind"),
    [
        pytest.param(COUNT, CLASSES, "identifier", id="sorted by class"),
        pytest.param(COUNT, np.tile(CLASSES[::2], 2), "identifier", id="two sorted batches"),
        pytest.param(COUNT, SHUFFLED[:40].repeat(5), "identifier", id="many classes in runs"),
        pytest.param(COUNT[SHUFFLED], CLASSES[SHUFFLED], "identifier", id="sorted, then shuffled"),
        pytest.param(COUNT, np.sort(NOISE), "identifier", id="sorted by amount"),
        pytest.param(COUNT, NOISE, "identifier", id="unrelated"),
        pytest.param(COUNT, np.sin(COUNT), "number", id="a sine"),
        pytest.param(COUNT, np.sqrt(COUNT), "number", id="a rising curve"),
        pytest.param(COUNT, COUNT / 100 + NOISE, "number", id="a noisy trend"),
        pytest.param(COUNT, COUNT % 7 > 3, "number", id="a weekly class"),
        pytest.param(COUNT[SHUFFLED], NOISE, "identifier", id="unrelated ranks"),
        pytest.param(COUNT[SHUFFLED], SHUFFLED + 50 * NOISE, "number", id="ranks"),
        pytest.param(COUNT + 17, CLASSES, "number", id="distances"),
    ],
)
def test_target_distinguishes_row_numbers_from_a_variable(x, y, kind):
    assert fit_preprocessor({"x": x, "other": OTHER}, y=y).to_dict()["columns"][0]["kind"] == kind


def test_statistics_cover_every_block_and_rank():
    x = np.arange(70_000)
    table = pd.DataFrame({"x": x, "other": x % 3})
    assert fit_preprocessor(table[::-1], y=np.sin(x)).width == 2
    halves = fit_on_ranks([table[:100], table[100:200]], y=np.sin(x[:100]))
    assert [preprocessor.width for preprocessor in halves] == [2, 2]


def test_a_sampled_function_is_learned():
    table = pd.DataFrame({"x": COUNT, "z": OTHER, "y": np.sin(COUNT / 20) + OTHER / 4})
    model = gpubp.train(table, "y")
    assert np.corrcoef(model.predict(table), table["y"])[0, 1] > 0.99


def test_sequential_first_column_matches_without_a_header(tmp_path):
    path = write_file(tmp_path, "".join(f"{x},{np.sin(x)}\n" for x in COUNT))
    preprocessor = fit_preprocessor(read_data(path).X)
    assert transform_to_dict(preprocessor, path) == {"1": COUNT.tolist()}
    for labelled in (pd.Series(COUNT).to_csv(header=False), "id,x\n70,1\n31,2\n"):
        with pytest.raises(ValueError, match="more than one way"):
            transform_to_dict(preprocessor, write_file(tmp_path, labelled))
