"""One-hot encoding of categories, and the normalization that merges variants of one category."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpubp.preprocessing.cells import MISSING_TOKENS, normalize_name, normalize_text, parse_number
from gpubp.preprocessing.encoders import ColumnEncoder, Input, ParsedColumn
from gpubp.preprocessing.table import Column, RowNumbers, TextColumn, to_text

ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_MIXED_CASE = re.compile(r"[a-z][A-Z]|[A-Z]{2}[a-z]")


def _make_key(text: str) -> str:
    """Return the key by which categories are compared. Short codes (Aa, aa) keep their case."""
    text = normalize_text(text)
    return normalize_name(text).removesuffix(".") if len(text) > 2 or text.lower() == "no" else text


def _make_lenient_key(text: str) -> str:
    """Apply `_make_key` after converting typographic quotes and dashes to ASCII."""
    return _make_key(text.translate(ASCII_PUNCTUATION))


def _count_mixed_case(variants: Iterable[str]) -> int:
    """Count the distinct variants that mix cases within a word, as iPhone does."""
    return len({re.sub(r"\W", "", text) for text in variants if _MIXED_CASE.search(text)})


def merge_variants(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each value to the most frequent variant of its category.

    Case is significant if a group has several mixed-case variants (the genotypes AaBb and AaBB),
    or if ignoring it would leave a single category.
    """

    def group_values(make_key: Callable[[str], str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for value in sorted(counts, key=lambda value: (-counts[value], value)):
            groups.setdefault(make_key(value), []).append(value)
        return groups

    groups = group_values(_make_lenient_key)
    is_single_category = len(groups.keys() - MISSING_TOKENS) == 1
    if is_single_category or any(_count_mixed_case(group) > 1 for group in groups.values()):
        groups = group_values(normalize_text)
    return {value: group[0] for group in groups.values() for value in group}


def compute_checksum(category: str) -> int:
    """Return a CRC-32 by which a category is recognized without storing its name."""
    return zlib.crc32(_make_lenient_key(category).lower().encode(errors="replace"))


def count_missing(text: TextColumn) -> int:
    is_missing = np.array([value.strip() in MISSING_TOKENS for value in text.values])
    return int(np.count_nonzero(is_missing[text.codes])) if is_missing.any() else 0


class CategoryIndex:
    """Maps any variant of a category to its index.

    `lenient` also accepts typographic punctuation and, if every category is a number, other
    formats of that number.
    """

    def __init__(self, categories: Sequence[str], lenient: bool) -> None:
        self._make_key = _make_lenient_key if lenient else _make_key
        self.by_value = {category: index for index, category in enumerate(categories)}
        keys = {self._make_key(category): index for category, index in self.by_value.items()}
        # Readers disagree on whether "NA" is missing, so all missing tokens share one category.
        missing = [index for index, category in enumerate(categories) if category in MISSING_TOKENS]
        self.by_key = dict.fromkeys(MISSING_TOKENS, missing[0]) if missing else {}
        self.by_key |= {key.lower(): index for key, index in keys.items()} | keys
        numbers = {parse_number(c): i for c, i in self.by_value.items() if c not in MISSING_TOKENS}
        self.by_number = numbers if lenient and None not in numbers else {}

    def get_index(self, text: str, default: int) -> int:
        if text in self.by_value:
            return self.by_value[text]
        key = self._make_key(text)
        index = self.by_key.get(key, self.by_key.get(key.lower()))
        index = self.by_value.get(normalize_text(text), index)
        if index is None and self.by_number:
            index = self.by_number.get(parse_number(text))
        return default if index is None else index


@dataclass(frozen=True)
class OneHotEncoder(ColumnEncoder):
    """Encodes a categorical column with one input for each category."""

    categories: tuple[str, ...] = ()  # "" is the category of missing values
    has_other_input: bool = False  # a last input is 1 for rare and unseen categories
    lenient: bool = False  # see CategoryIndex; False only in model files of format 1
    rare_checksums: tuple[int, ...] = ()  # of the training categories that have no input

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        values = [category or "(missing)" for category in self.categories]
        values += ["(other)"] if self.has_other_input else []
        return tuple(Input(f"{self.name}={value}", "category", self.name) for value in values)

    @property
    def accepts_numbers(self) -> bool:
        return bool(self.category_index.by_number)

    def describe_inputs(self) -> list[str]:
        one_hot = "COLUMN=VALUE is 1 where the column has that value, and otherwise 0."
        other = "COLUMN=(other) is 1 where the value has no input of its own."
        return [one_hot, other] if self.has_other_input else [one_hot]

    def get_dtype(self, source_dtype: np.dtype) -> np.dtype:
        return np.dtype(np.float32)

    @cached_property
    def category_index(self) -> CategoryIndex:
        return CategoryIndex(self.categories, self.lenient)

    @cached_property
    def _input_indices(self) -> np.ndarray:
        return np.arange(self.width)[:, None]

    @cached_property
    def _rare_set(self) -> frozenset[int]:
        return frozenset(self.rare_checksums)

    def parse_column(self, column: Column, row_numbers: RowNumbers) -> ParsedColumn:
        text, other_index = to_text(column), len(self.categories)
        index_by_code = [self.category_index.get_index(v, other_index) for v in text.values]
        indices, has_other = np.array(index_by_code)[text.codes], other_index in index_by_code
        missing_count = count_missing(text)
        if not has_other or missing_count == len(text):
            return ParsedColumn(indices, missing_count=missing_count)
        codes = np.unique(text.codes[indices == other_index]).tolist()
        others = (normalize_text(text.values[code]) for code in codes)
        unseen = (v or "(missing)" for v in others if compute_checksum(v) not in self._rare_set)
        return ParsedColumn(indices, missing_count=missing_count, unseen_categories=tuple(unseen))

    def write_inputs(self, parsed: ParsedColumn, out: np.ndarray) -> None:
        out[:] = self._input_indices == parsed.values
