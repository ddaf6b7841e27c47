"""The column encoders of `preprocessing/` as ONNX nodes: from raw columns to the input matrix.

Each encoder becomes a list of float64 tensors, of shape (row_count,) or (row_count, input_count).
"""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpubp.exporters import onnx_text
from gpubp.exporters.onnx_builder import GraphBuilder
from gpubp.exporters.onnx_dates import add_date_inputs
from gpubp.preprocessing import cells
from gpubp.preprocessing.categories import ASCII_PUNCTUATION, OneHotEncoder
from gpubp.preprocessing.dates import DateEncoder
from gpubp.preprocessing.encoders import ColumnEncoder, ScalarEncoder
from gpubp.preprocessing.hashing import HashedEncoder
from gpubp.preprocessing.table import format_names, format_value

_MAX_EXACT_INTEGER = 2.0**53  # in float64
_QUOTES = r'"\x00\x1a'  # that `cells.normalize_text` strips
_SHORT_CODE = r"(?s)(.[\pM\x{1160}-\x{11ff}]*){0,2}"  # up to two characters, once composed


class _TextForms(NamedTuple):
    """The tensors by which `CategoryIndex` matches a cell. Characters are decomposed (NFKD)."""

    normalized: str
    short_key: str  # with its case; "" for a longer cell
    folded_key: str  # without case, and followed by ".", since a long cell may end with one


class InputType(NamedTuple):
    dtype: type  # object for strings
    description: str


def get_input_type(encoder: ColumnEncoder) -> InputType:
    """Return the type of the column's graph input."""
    if isinstance(encoder, DateEncoder):
        return InputType(object, 'ISO 8601 strings, with "" for missing')
    if encoder.accepts_numbers:
        return InputType(np.float64, "float64, with NaN for missing")
    return InputType(object, 'Strings, with "" for missing')


def _find_obstacle(encoder: ColumnEncoder) -> str | None:
    """Return why a graph cannot encode the column as `encoder` does, or None if it can."""
    if isinstance(encoder, ScalarEncoder) and encoder.tokens:
        return f"mixes values with the text or units {format_names(encoder.tokens, 3)}"
    if type(encoder) is OneHotEncoder and encoder.accepts_numbers:
        numbers = list(map(cells.parse_number, encoder.categories))
        is_too_long = any(abs(number or 0) >= _MAX_EXACT_INTEGER for number in numbers)
        if is_too_long or len(set(map(format_value, numbers))) < len(numbers):
            return "has numeric categories that float64 cannot distinguish"
    return None


def _add_imputation(graph: GraphBuilder, name: str, imputed_value: float | None) -> list[str]:
    """Return the imputed number of column `name`, and its missing indicator."""
    is_missing = graph.add_node("IsNaN", name)
    x = name if imputed_value is None else graph.add_node("Where", is_missing, imputed_value, name)
    is_finite = graph.add_node("Equal", graph.add_node("Mul", x, 0.0), 0.0)
    x = graph.add_assertion(x, is_finite, f"column {name!r} requires a finite number")
    return [x, graph.add_cast(is_missing, np.float64)]


def _add_one_hot(graph: GraphBuilder, index: str, values: Any) -> str:
    is_equal = graph.add_node("Equal", graph.add_node("Unsqueeze", index, [1]), values)
    return graph.add_cast(is_equal, np.float64)


def _decompose(text: str) -> str:
    return unicodedata.normalize("NFKD", text)


def _decompose_leniently(text: str) -> str:
    return _decompose(text.translate(ASCII_PUNCTUATION))


def _fold_case(text: str) -> str:
    return _decompose(text.casefold())


def _add_text_forms(graph: GraphBuilder, encoders: Sequence[OneHotEncoder]) -> list[_TextForms]:
    """Normalize the distinct cells of all the columns at once, so each table is stored once."""
    texts = [*cells.MISSING_TOKENS, ' "', *(c for encoder in encoders for c in encoder.categories)]
    alphabet = set(_fold_case("".join(texts)) + _fold_case(_decompose_leniently("".join(texts))))

    def add_conversion(text: str, convert: Callable[[str], str]) -> str:
        table = onnx_text.make_translation_table(convert)
        relevant = {old: new for old, new in table.items() if set(_fold_case(new)) <= alphabet}
        return onnx_text.add_translate(graph, text, relevant)

    def add_trim(text: str) -> str:
        return onnx_text.add_strip(graph, onnx_text.add_strip(graph, text), _QUOTES)

    stacked = graph.add_node("Concat", *(encoder.name for encoder in encoders), axis=0)
    distinct, _, codes = graph.add_multi_output_node("Unique", 3, stacked)
    key = normalized = add_trim(add_conversion(distinct, _decompose))
    if encoders[0].lenient:
        key = add_trim(add_conversion(distinct, _decompose_leniently))
    is_short = onnx_text.add_match(graph, key, _SHORT_CODE)
    short_key = graph.add_node("Where", is_short, key, graph.add_literal("", object))
    lower = onnx_text.add_suffix(graph, onnx_text.add_lower(graph, short_key), ".")
    folded = onnx_text.add_space_collapse(graph, add_conversion(add_trim(key), _fold_case))
    has_stop = onnx_text.add_match(graph, folded, r".*\.")
    folded = graph.add_node("Where", has_stop, folded, onnx_text.add_suffix(graph, folded, "."))
    folded_key = graph.add_node("Where", is_short, lower, folded)
    count = len(encoders)
    return [
        _TextForms(*(graph.add_node("Gather", x, c) for x in (normalized, short_key, folded_key)))
        for c in graph.add_multi_output_node("Split", count, codes, num_outputs=count)
    ]


def _add_text_category(graph: GraphBuilder, encoder: OneHotEncoder, forms: _TextForms) -> str:
    """Add the lookups of `CategoryIndex.get_index`; each later one takes precedence."""
    known, other_index = encoder.category_index, len(encoder.categories)
    by_key = {_decompose(key): index for key, index in known.by_key.items()}
    folded = {f"{key}.": index for key, index in by_key.items()}
    index = graph.add_lookup(forms.folded_key, folded, other_index)
    lookups: list[tuple[str, Mapping[str, int]]] = [
        (forms.short_key, {key: index for key, index in by_key.items() if key}),
        (forms.normalized, {_decompose(value): index for value, index in known.by_value.items()}),
    ]
    for text, table in lookups:
        match = graph.add_lookup(text, table, -1)
        index = graph.add_node("Where", graph.add_node("Less", match, 0), index, match)
    return _add_one_hot(graph, index, np.arange(encoder.width))


def _add_numeric_category(graph: GraphBuilder, encoder: OneHotEncoder) -> str:
    known = encoder.category_index
    other_index = len(encoder.categories)
    is_equal = _add_one_hot(graph, encoder.name, np.array(list(known.by_number), float))
    offsets = np.array(list(known.by_number.values()), float) - other_index
    index = graph.add_node("Add", graph.add_node("MatMul", is_equal, offsets), float(other_index))
    missing_index = float(known.get_index("", other_index))
    index = graph.add_node("Where", graph.add_node("IsNaN", encoder.name), missing_index, index)
    return _add_one_hot(graph, index, np.arange(encoder.width, dtype=float))


def _add_number_format(graph: GraphBuilder, name: str) -> str:
    """Add `format_value`. A cast to string keeps 8 digits of a number that is not an integer."""
    is_missing = graph.add_node("IsNaN", name)
    x = graph.add_node("Where", is_missing, 0.0, name)
    is_integer = graph.add_node("Equal", graph.add_node("Floor", x), x)
    integer_text = graph.add_cast(graph.add_cast(x, np.int64), object)
    text = graph.add_node("Where", is_integer, integer_text, graph.add_cast(x, object))
    is_exact = graph.add_node("Equal", graph.add_cast(text, np.float64), x)
    is_in_range = graph.add_node("Less", graph.add_node("Abs", x), _MAX_EXACT_INTEGER)
    message = f"column {name!r} requires an integer below 2^53, or at most 8 significant digits"
    text = graph.add_assertion(text, graph.add_node("And", is_exact, is_in_range), message)
    return graph.add_node("Where", is_missing, graph.add_literal("", object), text)


def _add_hash(graph: GraphBuilder, text: str) -> str:
    return graph.add_cast(graph.add_node("MurmurHash3", text, seed=0, positive=1), np.int64)


def _add_weights(graph: GraphBuilder, hashes: str, table: tuple[np.ndarray, np.ndarray]) -> str:
    """Add each hash's row of weights, which is 0 for an unknown hash."""
    known, weights = table
    indices = graph.add_lookup(hashes, {key: i for i, key in enumerate(known.tolist())}, len(known))
    rows = graph.add_node("Gather", np.pad(weights, ((0, 1), (0, 0))), indices)
    return graph.add_cast(rows, np.float64)


def _add_word_scores(graph: GraphBuilder, encoder: HashedEncoder, text: str) -> str:
    # The last word only keeps the tensor from being empty.
    words = onnx_text.add_findall(graph, onnx_text.add_suffix(graph, text, " 0"), r"[\pL\pN]+")
    is_word = graph.add_cast(onnx_text.add_match(graph, words, ".+"), np.float64)
    mask = graph.add_node("CumSum", is_word, 1, exclusive=1, reverse=1)
    mask = graph.add_node("Unsqueeze", graph.add_node("Sign", mask), [2])
    weights = _add_weights(graph, _add_hash(graph, words), encoder.words)
    total = graph.add_node("ReduceSum", graph.add_node("Mul", weights, mask), [1], keepdims=0)
    count = graph.add_node("Max", graph.add_node("ReduceSum", mask, [1], keepdims=0), 1.0)
    return graph.add_node("Div", total, graph.add_node("Sqrt", count))


def _add_hashed(graph: GraphBuilder, encoder: HashedEncoder) -> list[str]:
    if encoder.is_numeric:
        key = lower = _add_number_format(graph, encoder.name)
    else:
        text = onnx_text.add_strip(graph, encoder.name)
        is_missing = graph.add_lookup(text, dict.fromkeys(sorted(cells.MISSING_TOKENS), 1), 0)
        empty = graph.add_literal("", object)
        text = graph.add_node("Where", graph.add_cast(is_missing, bool), empty, text)
        lower = onnx_text.add_lower(graph, text)
        key = graph.add_node("Where", onnx_text.add_match(graph, text, "(?s).{0,2}"), text, lower)
    hashes, inputs = _add_hash(graph, key), []
    if encoder.imputed_value is not None:
        inputs.append(_add_imputation(graph, encoder.name, encoder.imputed_value)[0])
    if encoder.categories:
        inputs.append(_add_one_hot(graph, hashes, encoder.category_hashes.astype(np.int64)))
    scores = [_add_weights(graph, hashes, encoder.values)] if encoder.value_table else []
    if encoder.word_table:
        log_count_padding = [0, 0, 0, encoder.fitted_width - encoder.score_count]
        word_scores = _add_word_scores(graph, encoder, lower)
        scores.append(graph.add_node("Pad", word_scores, log_count_padding))
    return [*inputs, graph.add_node("Sum", *scores)] if scores else inputs


def _add_encoder(graph: GraphBuilder, encoder: ColumnEncoder) -> list[str]:
    match encoder:
        case HashedEncoder():
            return _add_hashed(graph, encoder)
        case OneHotEncoder():
            return [_add_numeric_category(graph, encoder)]
        case DateEncoder():
            return add_date_inputs(graph, encoder)
    assert isinstance(encoder, ScalarEncoder)
    return _add_imputation(graph, encoder.name, encoder.imputed_value)[: encoder.width]


def add_column_encoders(graph: GraphBuilder, encoders: Sequence[ColumnEncoder]) -> str:
    """Add the float64 input matrix, given a graph input that has the name of each encoder.

    Raises ValueError, naming each column that a graph cannot encode exactly.
    """
    if obstacles := [f"{e.name!r} {text}" for e in encoders if (text := _find_obstacle(e))]:
        raise ValueError(
            f"a graph cannot encode these columns as gpubp does: {'; '.join(obstacles)}. Clean or "
            "ignore them and train again, or export with inputs='matrix'"
        )
    categorical = [e for e in encoders if type(e) is OneHotEncoder and not e.accepts_numbers]
    inputs: dict[str, list[str]] = {}
    for lenient in sorted({encoder.lenient for encoder in categorical}):
        group = [encoder for encoder in categorical if encoder.lenient == lenient]
        for member, forms in zip(group, _add_text_forms(graph, group), strict=True):
            inputs[member.name] = [_add_text_category(graph, member, forms)]
    blocks = [x for e in encoders for x in inputs.get(e.name) or _add_encoder(graph, e)]
    return graph.add_node("Concat", *(graph.add_node("Flatten", x) for x in blocks), axis=1)
