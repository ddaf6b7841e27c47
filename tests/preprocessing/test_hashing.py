"""The hashes are part of the model file format, and ONNX Runtime can compute them."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from gpubp.preprocessing.hashing import hash_value, hash_words
from gpubp.preprocessing.preprocessor import Preprocessor


def test_onnx_runtime_computes_the_same_word_hashes():
    onnxruntime = pytest.importorskip("onnxruntime")
    text, domain = "café_au-lait, 24x7 東京 привет!", "com.microsoft"
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "", "tokenexp": r"[\pL\pN]+"}
    nodes = [
        helper.make_node("Tokenizer", ["text"], ["words"], domain=domain, **settings),
        helper.make_node("MurmurHash3", ["words"], ["hashes"], domain=domain, seed=0, positive=1),
    ]
    inputs = [helper.make_tensor_value_info("text", TensorProto.STRING, [1])]
    outputs = [helper.make_tensor_value_info("hashes", TensorProto.UINT32, None)]
    model = helper.make_model(
        helper.make_graph(nodes, "words", inputs, outputs),
        opset_imports=[helper.make_opsetid("", 13), helper.make_opsetid(domain, 1)],
        ir_version=7,
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (expected,) = session.run(None, {"text": np.array([text], object)})
    hashes, counts = hash_words([text])
    assert (hashes.tolist(), counts.tolist()) == (expected[0].tolist(), [6])


@pytest.mark.parametrize(
    ("first", "second", "is_numeric", "is_equal"),
    [
        (" Ann Lee", "ann lee", False, True),
        ("Aa", "aa", False, False),
        ("NA", "", False, True),
        ("007", "7", False, False),
        ("007", "7.0", True, True),
        ("900719925474099301", "900719925474099302", True, False),
    ],
)
def test_variants_of_a_value_share_a_hash(first, second, is_numeric, is_equal):
    assert (hash_value(first, is_numeric) == hash_value(second, is_numeric)) == is_equal


@pytest.mark.parametrize(
    "settings", [{"scores": 1}, {"scores": 1, "words": "AAAA"}, {"categories": ["#no"]}]
)
def test_malformed_hashed_column_raises(settings):
    with pytest.raises(ValueError, match="malformed"):
        Preprocessor.from_dict(
            {"width": 1, "columns": [{"name": "a", "kind": "hashed"} | settings]}
        )
