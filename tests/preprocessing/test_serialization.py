"""The stored form of a Preprocessor. The literals here are the model file format."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

import gpubp
from gpubp.preprocessing.preprocessor import Preprocessor

FIXTURES = Path(__file__).parents[1] / "fixtures"
DAY = 86_400


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("task", ["classes", "regression"])
def test_released_files_are_serialized_identically(version, task):
    path = FIXTURES / f"format-{version}-{task}.safetensors"
    with safe_open(path, "np") as file:
        stored = json.loads(file.metadata()["description"])["inputs"]
    for column in stored["columns"]:
        column |= {"fill_dash": True} if (version, column["kind"]) == (1, "number") else {}
    assert json.dumps(gpubp.load(path).encoding.to_dict()) == json.dumps(stored)


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ({"kind": "identifier"}, ["a"], [[]]),
        ({"kind": "constant"}, ["a"], [[]]),
        ({"kind": "ignored"}, ["a"], [[]]),
        ({"kind": "target"}, ["a"], [[]]),
        ({"kind": "number"}, [2], [[2]]),
        ({"kind": "number", "fill": 1.5, "flagged": True}, [2, None], [[2, 0], [1.5, 1]]),
        ({"kind": "boolean", "fill": 0.5, "flagged": True}, ["true", ""], [[1, 0], [0.5, 1]]),
        ({"kind": "date-dmy", "fill": 0.0}, ["02/01/1970"], [[DAY]]),
        ({"kind": "date-mdy", "fill": 0.0}, ["02/01/1970"], [[31 * DAY]]),
        ({"kind": "date", "fill": 0.0, "first_year": 1900}, ["31 Dec 68"], [[-366 * DAY]]),
        (
            {
                "kind": "date",
                "fill": 100.0,
                "flagged": True,
                "origin": 60.0,
                "cycles": ["hour", "weekday", "day of year"],
            },
            ["1970-01-02 06:00", ""],
            [[1.25 * DAY - 60, 6, 4, 1, 0], [40, 12, 3, 182, 1]],
        ),
        ({"kind": "date-ymd", "fill": 0.0}, [19700102], [[DAY]]),
        ({"kind": "number", "fill": 1.5, "fill_dash": True}, [" - "], [[1.5]]),
        (
            {"kind": "number", "fill": 9.0, "unit": "kg", "tokens": ["g", "t"], "fill_text": True},
            ["2 kg", "3 g", "T", "oops"],
            [[2, 0, 0], [3, 1, 0], [9, 0, 1], [9, 0, 0]],
        ),
        (
            # MurmurHash3 of "hello" is 0x248bfa47. Its value has the score 1 and the log count 2,
            # and its word the score 4.
            {
                "kind": "hashed",
                "categories": ["#248bfa47"],
                "scores": 1,
                "values": "R/qLJAAAgD8AAABA",
                "words": "R/qLJAAAgEA=",
            },
            [" Hello", "hello, a b c", "other"],
            [[1, 5, 2], [0, 2, 0], [0, 0, 0]],
        ),
        ({"kind": "category", "categories": ["7", "8"]}, ["07", "8"], [[0, 0], [0, 1]]),
        (
            {"kind": "category", "categories": ["7"], "pooled": True, "lenient": True, "rare": [1]},
            ["07", "8"],
            [[1, 0], [0, 1]],
        ),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_every_kind_and_key_keeps_its_name_and_meaning(column, cells, expected):
    stored = {
        "width": 1 + len(expected[0]),
        "columns": [{"name": "first", "kind": "number"}, {"name": "x"} | column],
        "named": True,
        "targets": [2],
        "decimal": ",",
    }
    preprocessor = Preprocessor.from_dict(stored)
    assert json.dumps(preprocessor.to_dict()) == json.dumps(stored)
    matrix = preprocessor.transform({"first": [0] * len(cells), "x": cells})
    assert matrix[:, 1:].tolist() == expected
