"""The hashed encoder of identifiers, high-cardinality categories and free text.

It stores no text: a cell and its words are known only by their MurmurHash3 (x86, 32 bits, seed 0,
of UTF-8), which ONNX Runtime can compute too. cross_fitting.py fits it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain

import numpy as np

from gpubp.preprocessing import cells
from gpubp.preprocessing.categories import OneHotEncoder, count_missing
from gpubp.preprocessing.encoders import Input, NumberEncoder, ParsedColumn
from gpubp.preprocessing.table import Column, RowNumbers, format_value, to_text

MAX_CLEAR_CATEGORIES = 30  # a column with more distinct values is stored as hashes
_MAX_CODE_LENGTH = 2  # codes such as Aa and aa keep their case
_WORD = re.compile(r"[^\W_]+")  # [\pL\pN]+ in RE2
_INTEGER = re.compile(r"0*(\d+)(?:\.0*)?")


@cache
def _get_hash_function() -> Callable[[bytes], int]:
    from mmh3 import mmh3_32_uintdigest

    return mmh3_32_uintdigest


def hash_value(cell: str, is_numeric: bool) -> int:
    """Hash a cell without its padding and case. If `is_numeric`, 07 and 7.0 are 7."""
    key = "" if cell.strip() in cells.MISSING_TOKENS else cell.strip()
    if is_numeric and (integer := _INTEGER.fullmatch(key)):
        key = integer[1]  # a float would round a long identifier
    elif is_numeric and (number := cells.parse_number(key)) is not None:
        key = format_value(number)
    key = key.lower() if len(key) > _MAX_CODE_LENGTH else key
    return _get_hash_function()(key.encode(errors="replace"))


def hash_words(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of the lower-case words of all `texts`, and the word count of each text."""
    compute_hash = _get_hash_function()
    hashes = [
        list(map(compute_hash, map(str.encode, _WORD.findall(text.lower()))))
        if text.strip() not in cells.MISSING_TOKENS
        else []
        for text in texts
    ]
    return np.fromiter(chain.from_iterable(hashes), np.uint32), np.fromiter(map(len, hashes), int)


def format_hash(value_hash: int) -> str:
    return f"#{value_hash:08x}"


def _make_record_dtype(width: int) -> np.dtype:
    return np.dtype([("hash", "<u4"), ("weights", "<f4", (width,))])


def pack_table(hashes: np.ndarray, weights: np.ndarray) -> bytes:
    """Return a record of each of the ascending `hashes` and its row of `weights`."""
    records = np.empty(len(hashes), _make_record_dtype(weights.shape[1]))
    records["hash"], records["weights"] = hashes, weights
    return records.tobytes()


def unpack_table(table: bytes, width: int) -> tuple[np.ndarray, np.ndarray]:
    records = np.frombuffer(table, _make_record_dtype(width))
    return np.ascontiguousarray(records["hash"]), records["weights"]


def _look_up_weights(table: tuple[np.ndarray, np.ndarray], hashes: np.ndarray) -> np.ndarray:
    """Return the weights of each of `hashes`, which are 0 for an unknown one."""
    known, weights = table
    indices = np.searchsorted(known, hashes).clip(max=len(known) - 1)
    return weights[indices] * (known[indices] == hashes)[:, None]


@dataclass(frozen=True)
class HashedEncoder(OneHotEncoder):
    """Encodes a cell as one-hot inputs of frequent values, a ridge regression's scores and a count.

    `categories` are formatted hashes. `rare_checksums` are the hashes of all training values, if
    unseen ones are to be reported.
    """

    is_numeric: bool = False
    imputed_value: float | None = None  # if set, the first input is the cell's number
    score_count: int = 0
    value_table: bytes = b""  # see `pack_table`: each value's scores, and then its log count
    word_table: bytes = b""  # each word's scores, summed and divided by sqrt(word count)

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        name, numbers = self.name, range(1, self.score_count + 1)
        number = [Input(name, "number", name, self.imputed_value)]
        categories = [Input(f"{name}={value}", "category", name) for value in self.categories]
        labels = [f"score {n}" for n in numbers] + ["log count"] * bool(self.value_table)
        scores = [Input(f"{name} ({label})", "score", name) for label in labels]
        return (*number * (self.imputed_value is not None), *categories, *scores)

    @property
    def fitted_width(self) -> int:
        """The number of last inputs, whose values in the training rows are out-of-fold."""
        return self.score_count + bool(self.value_table)

    @property
    def accepts_numbers(self) -> bool:
        return self.is_numeric

    @cached_property
    def values(self) -> tuple[np.ndarray, np.ndarray]:
        return unpack_table(self.value_table, self.score_count + 1)

    @cached_property
    def words(self) -> tuple[np.ndarray, np.ndarray]:
        return unpack_table(self.word_table, self.score_count)

    @cached_property
    def category_hashes(self) -> np.ndarray:
        return np.array([int(value[1:], 16) for value in self.categories], np.uint32)

    def check_tables(self) -> None:
        """Raise ValueError if the attributes, as read from a file, are inconsistent."""
        tables = (self.values, self.words) if self.score_count else ()
        is_valid = all((h[1:] > h[:-1]).all() and np.isfinite(w).all() for h, w in tables)
        has_table = bool(self.value_table or self.word_table)
        is_unique = len(set(self.category_hashes.tolist())) == len(self.categories)
        if not (is_valid and is_unique and has_table == bool(self.score_count)):
            raise ValueError(f"the hash tables of column {self.name!r} are inconsistent")

    def describe_inputs(self) -> list[str]:
        return ["COLUMN=#HASH, COLUMN (score N) and COLUMN (log count) come from model.encode."]

    def get_dtype(self, source_dtype: np.dtype) -> np.dtype:
        return np.dtype(np.float32 if self.imputed_value is None else np.float64)

    def parse_column(self, column: Column, row_numbers: RowNumbers) -> ParsedColumn:
        text = to_text(column)
        hashes = np.array([hash_value(value, self.is_numeric) for value in text.values], np.uint32)
        fitted = np.zeros((len(hashes), self.fitted_width), np.float32)
        if self.value_table:
            fitted += _look_up_weights(self.values, hashes)
        if self.word_table:
            word_hashes, counts = hash_words(text.values)
            owners = np.repeat(np.arange(len(counts)), counts)
            for index, weights in enumerate(_look_up_weights(self.words, word_hashes).T):
                sums = np.bincount(owners, weights, len(counts))
                fitted[:, index] += sums / np.sqrt(np.maximum(counts, 1))
        extra_inputs = fitted[text.codes]
        if self.imputed_value is not None:
            parsed = NumberEncoder(self.name, self.imputed_value).parse_column(column, row_numbers)
            extra_inputs = np.column_stack([parsed.values, extra_inputs])
        codes = np.unique(text.codes).tolist() if self.rare_checksums else []
        unseen = [text.values[c] or "(missing)" for c in codes if hashes[c] not in self._rare_set]
        return ParsedColumn(
            hashes[text.codes],
            missing_count=count_missing(text),
            unseen_categories=tuple(unseen),
            extra_inputs=extra_inputs,
        )

    def write_inputs(self, parsed: ParsedColumn, out: np.ndarray) -> None:
        assert parsed.extra_inputs is not None
        start = int(self.imputed_value is not None)
        stop = start + len(self.categories)
        out[:start], out[stop:] = np.split(parsed.extra_inputs.T, [start])
        out[start:stop] = self.category_hashes[:, None] == parsed.values
