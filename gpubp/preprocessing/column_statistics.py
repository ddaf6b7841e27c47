"""Statistics of one column for schema inference, mergeable across blocks and MPI ranks."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import compress
from typing import Self

import numpy as np

from gpubp.preprocessing import cells
from gpubp.preprocessing.dates import DateEncoder, Ranges, compute_ranges, to_seconds
from gpubp.preprocessing.encoders import ANY_UNIT, BooleanEncoder, NumberEncoder, ScalarEncoder
from gpubp.preprocessing.row_numbers import IntegerSample
from gpubp.preprocessing.table import (
    Column,
    RowNumbers,
    TextColumn,
    drop_local_time,
    format_names,
    is_datetime,
    to_text,
)

MAX_CARDINALITY = 10_000  # above this, distinct values are not counted
_LOW_CARDINALITY = 12  # typical of a short list of categories
_MAX_COUNTED_TOKENS = 1000  # distinct units, or distinct unparseable cells
_RARE_COUNT, _RARE_FRACTION = 5, 0.01  # a category is rare if it is below both
# Of the cells that are not plain values: up to the first fraction never make a column text, and
# rare ones above the second always do.
_MAX_TYPO_FRACTION, _MAX_RARE_TEXT_FRACTION = 0.02, 0.2
_SAMPLE_CELLS = 100  # parsed as each type before the whole column is
_MIN_IMPUTED_TEXT_ROWS = 20  # in a shorter column, a single text among values is an error
_PLAIN_NUMBER = "0123456789.,-"
_MAX_FUTURE_YEARS = 10  # of a two-digit year in training

# The candidate types of a column, as unfitted encoders.
NUMBER, _BOOLEAN = NumberEncoder("", unit=ANY_UNIT), BooleanEncoder("")
_DATE = DateEncoder("", first_year=date.today().year + _MAX_FUTURE_YEARS - 99)
_DAY_FIRST, _MONTH_FIRST = replace(_DATE, order="dmy"), replace(_DATE, order="mdy")
_DATE_TYPES = (_DATE, _DAY_FIRST, _MONTH_FIRST)
COMPACT_DATE = replace(_DATE, order="ymd")


def compute_min_count(row_count: int) -> float:
    """Return the row count below which a category is rare."""
    return min(_RARE_COUNT, _RARE_FRACTION * row_count)


def _add_counts(total: Counter[str], counts: Iterable[tuple[str, int]]) -> None:
    for token, count in counts:
        if token in total or len(total) < _MAX_COUNTED_TOKENS:
            total[token] += count


@dataclass
class ParseAttempt:
    """The result of parsing a column as one candidate type."""

    count: int = 0  # of finite values
    total: float = 0.0
    first_infinite: tuple[int, str] | None = None  # row number and cell
    unparseable: dict[str, int] = field(default_factory=dict)  # first few cells, to row numbers
    ranges: Ranges = field(default_factory=dict)  # of dates
    token_counts: Counter[str] = field(default_factory=Counter)  # rows of unparseable text
    unit_counts: Counter[str] = field(default_factory=Counter)  # rows of numbers with a unit

    @classmethod
    def from_values(cls, values: np.ndarray, row_numbers: RowNumbers) -> Self:
        self = cls()
        with np.errstate(all="ignore"):
            self.total = float(values.sum(dtype=np.float64))
            if not math.isfinite(self.total):
                infinite = np.flatnonzero(np.isinf(values))
                if len(infinite):
                    self.first_infinite = int(row_numbers[infinite[0]]), str(values[infinite[0]])
                values = values[np.isfinite(values)]
                self.total = float(values.sum(dtype=np.float64))
        self.count = len(values)
        return self

    def record_unparseable(self, text: TextColumn, mask: np.ndarray, numbers: RowNumbers) -> None:
        """Record the first occurrence of the `text.values` for which `mask` is True."""
        remaining = mask[text.codes]
        while len(self.unparseable) <= _LOW_CARDINALITY and remaining.any():
            row = int(remaining.argmax())
            self.unparseable.setdefault(text.values[text.codes[row]].strip(), int(numbers[row]))
            remaining &= text.codes != text.codes[row]

    def merge(self, other: Self) -> None:
        self.count += other.count
        self.total += other.total
        _add_counts(self.token_counts, other.token_counts.items())
        _add_counts(self.unit_counts, other.unit_counts.items())
        self.first_infinite = self.first_infinite or other.first_infinite
        for cell, row_number in other.unparseable.items():
            if len(self.unparseable) <= _LOW_CARDINALITY:
                self.unparseable.setdefault(cell, row_number)
        for name, (low, high) in other.ranges.items():
            current = self.ranges.get(name, (low, high))
            self.ranges[name] = min(low, current[0]), max(high, current[1])


def _sample_values(text: TextColumn) -> TextColumn:
    """Subsample `text.values` for parsing. The result's `codes` are invalid."""
    return replace(text, values=text.values[:: len(text.values) // _SAMPLE_CELLS + 1])


def _attempt_parse(
    candidate: ScalarEncoder, text: TextColumn, present: np.ndarray, row_numbers: RowNumbers
) -> tuple[ParseAttempt, np.ndarray | None]:
    """Parse `text` as `candidate`. The values are None if a sample is mostly unparseable."""
    sample = _sample_values(text)
    threshold = 0 if len(sample.values) == len(text.values) else len(sample.values) // 5
    attempt, values, unparseable = ParseAttempt(), None, present
    if np.count_nonzero(~np.isnan(candidate.parse_text(sample)[0])) > threshold:
        distinct, unparseable = candidate.parse_text(text)
        values = distinct[text.codes]
        attempt = ParseAttempt.from_values(values, row_numbers)
        if isinstance(candidate, DateEncoder):
            attempt.ranges = compute_ranges(text, values)
        counts = np.bincount(text.codes, minlength=len(text.values)).tolist()
        invalid = compress(zip(text.values, counts, strict=True), unparseable)
        _add_counts(attempt.token_counts, ((cells.normalize_name(v), n) for v, n in invalid if n))
        if candidate is NUMBER:
            valid = compress(zip(text.values, counts, strict=True), np.isfinite(distinct))
            units = ((cells.split_unit(v)[1], n) for v, n in valid if v.strip(_PLAIN_NUMBER))
            _add_counts(attempt.unit_counts, ((unit, n) for unit, n in units if unit and n))
    attempt.record_unparseable(text, unparseable, row_numbers)
    return attempt, values


@dataclass
class ColumnStatistics:
    name: str
    categorical: bool = False  # declared by the user or by the dtype
    row_count: int = 0
    present_count: int = 0  # rows that are not missing
    attempts: dict[ScalarEncoder, ParseAttempt] = field(default_factory=dict)
    value_counts: Counter[str] | None = field(default_factory=Counter)  # None above the maximum
    has_two_digit_years: bool = False
    is_integer: bool = True  # whether all numbers are whole
    # None once the column cannot be a row number.
    integers: IntegerSample | None = field(default_factory=IntegerSample)

    def get_attempt(self, candidate: ScalarEncoder) -> ParseAttempt:
        return self.attempts.get(candidate) or self.attempts.setdefault(candidate, ParseAttempt())

    def get_attempt_of(self, encoder: ScalarEncoder) -> ParseAttempt:
        """Return the attempt of the candidate type from which `encoder` was fitted."""
        if isinstance(encoder, DateEncoder):
            return self.attempts[replace(_DATE, order=encoder.order)]
        return self.attempts[NUMBER if isinstance(encoder, NumberEncoder) else _BOOLEAN]

    def is_final(self) -> bool:
        """Return whether this is high-cardinality text, whose type no further row can change."""
        return self.value_counts is None and not any(a.count for a in self.attempts.values())

    def add_block(self, column: Column, row_numbers: RowNumbers, targets: np.ndarray) -> None:
        """Accumulate a block of the column. `targets` has one value for each of its rows."""
        self.row_count += len(row_numbers)
        if isinstance(column, TextColumn) or self.categorical:
            self._add_text(to_text(column), row_numbers, targets)
            return
        if is_datetime(column):
            seconds = to_seconds(drop_local_time(column))
            attempt = ParseAttempt.from_values(seconds, row_numbers)
            attempt.ranges = compute_ranges(column, seconds)
            for candidate in _DATE_TYPES:
                self.get_attempt(candidate).merge(attempt)
        else:
            attempt = ParseAttempt.from_values(column, row_numbers)
            self.get_attempt(_BOOLEAN if column.dtype.kind == "b" else NUMBER).merge(attempt)
            self._add_integers(column, row_numbers, targets)
        self.present_count += attempt.count

    def _add_integers(self, values: np.ndarray, numbers: RowNumbers, targets: np.ndarray) -> None:
        # Most columns are eliminated by a duplicate or a fraction in their first cells.
        head = [value for value in values[:_SAMPLE_CELLS].tolist() if math.isfinite(value)]
        self.is_integer = self.is_integer and not any(value % 1 for value in head)
        if self.is_integer and values.dtype.kind == "f":
            self.is_integer = not (np.floor(values) < values).any()
        if self.is_integer and head and cells.is_compact_date(str(head[0])):
            text = to_text(values)
            attempt, _ = _attempt_parse(
                COMPACT_DATE, text, np.zeros(len(text.values), bool), numbers
            )
            self.get_attempt(COMPACT_DATE).merge(attempt)
        if not self.is_integer or len(set(head)) < len(head):
            self.integers = None
        elif self.integers:
            finite = np.isfinite(values)
            sample = IntegerSample.from_rows(values[finite].astype(np.float64), targets[finite])
            self._merge_integers(sample)

    def _merge_integers(self, later: IntegerSample | None) -> None:
        self.integers = self.integers.concatenate(later) if self.integers and later else None

    def _count_values(self, text: TextColumn) -> None:
        counts = np.bincount(text.codes, minlength=len(text.values))
        codes = np.flatnonzero(counts).tolist()
        block_counts = None if len(codes) > MAX_CARDINALITY else Counter[str]()
        if block_counts is not None and self.value_counts is not None:
            for code in codes:
                block_counts[text.values[code]] += int(counts[code])
        self._merge_counts(block_counts)

    def _merge_counts(self, counts: Counter[str] | None) -> None:
        if self.value_counts is not None and counts:
            self.value_counts.update(counts)
        if counts is None or len(self.value_counts or ()) > MAX_CARDINALITY:
            self.value_counts = None

    def _add_text(self, text: TextColumn, row_numbers: RowNumbers, targets: np.ndarray) -> None:
        self._count_values(text)
        self.categorical |= text.categorical
        present = np.array([not cells.is_missing(value) for value in text.values])
        self.present_count += int(present[text.codes].sum())
        if self.categorical:
            return
        attempt, numbers = _attempt_parse(NUMBER, text, present, row_numbers)
        self.get_attempt(NUMBER).merge(attempt)
        if numbers is not None:
            self._add_integers(numbers, row_numbers, targets)
        self.get_attempt(_BOOLEAN).merge(_attempt_parse(_BOOLEAN, text, present, row_numbers)[0])
        # Dates that start with the year parse identically in both orders of day and month.
        is_year_first = all(value[:4].isdecimal() for value in compress(text.values, present))
        for candidate in _DATE_TYPES:
            if candidate is _DATE or not is_year_first:
                attempt, _ = _attempt_parse(candidate, text, present, row_numbers)
                if attempt.count:
                    self.has_two_digit_years |= candidate.has_two_digit_years(_sample_values(text))
            self.get_attempt(candidate).merge(attempt)

    def merge(self, later: Self) -> None:
        """Add the statistics of subsequent rows."""
        self.row_count += later.row_count
        self.present_count += later.present_count
        self.categorical |= later.categorical
        self.is_integer &= later.is_integer
        self.has_two_digit_years |= later.has_two_digit_years
        self._merge_counts(later.value_counts)
        self._merge_integers(later.integers)
        for candidate, attempt in later.attempts.items():
            self.get_attempt(candidate).merge(attempt)

    def infer_scalar_type(
        self, allow_text: bool = False, date_order: str | None = None
    ) -> ScalarEncoder | None:
        """Return the best candidate type with its unit and tokens, or None for a text column.

        Infinity and an ambiguous date raise ValueError. Without `allow_text`, so does any text.
        """
        counts = {c: attempt.count for c, attempt in self.attempts.items() if c != COMPACT_DATE}
        if self.categorical or not counts:
            return None
        best = max(counts, key=counts.__getitem__)
        parsed_count = counts[best]
        if isinstance(best, DateEncoder):
            is_tie = counts[_DAY_FIRST] == counts[_MONTH_FIRST]
            best = _DATE if is_tie else max(_DAY_FIRST, _MONTH_FIRST, key=counts.__getitem__)
            best = replace(best, order=date_order) if date_order else best
        attempt = self.attempts[best]
        encoder = self._fit_tokens(replace(best, name=self.name), attempt)
        is_all_infinite = attempt.first_infinite and not attempt.unparseable and not parsed_count
        if not (is_all_infinite or self._is_scalar(encoder, attempt, parsed_count)):
            return None
        self._check_cells(encoder, attempt, allow_text)
        return encoder

    def _fit_tokens(self, encoder: ScalarEncoder, attempt: ParseAttempt) -> ScalarEncoder:
        """Select the most frequent unit. Other frequent units and texts become tokens."""
        counts = attempt.token_counts + attempt.unit_counts
        if isinstance(encoder, NumberEncoder):
            units = {"": attempt.count - attempt.unit_counts.total()} | attempt.unit_counts
            encoder = replace(encoder, unit=max(sorted(units), key=units.__getitem__))
            counts.pop(encoder.unit, None)
        min_count = max(compute_min_count(self.row_count), 2)
        frequent = sorted((-n, token) for token, n in counts.items() if n >= min_count)
        tokens = tuple(sorted(token for _, token in frequent[:_LOW_CARDINALITY]))
        has_rare = len(tokens) < len(counts)
        return replace(encoder, tokens=tokens, imputes_text=has_rare)

    def _is_scalar(self, encoder: ScalarEncoder, attempt: ParseAttempt, parsed_count: int) -> bool:
        """Distinguish values with some text from categories (1, 2, 3+) and codes (7, A5)."""
        text_count = self.present_count - parsed_count + attempt.unit_counts.total()
        if not parsed_count or (text_count and isinstance(encoder, BooleanEncoder)):
            return False
        if text_count <= _MAX_TYPO_FRACTION * self.present_count or 1 == text_count < parsed_count:
            return True
        counts = attempt.token_counts + attempt.unit_counts
        known = {*encoder.tokens, encoder.unit if isinstance(encoder, NumberEncoder) else ""}
        if (
            text_count - sum(counts[t] for t in known)
            > _MAX_RARE_TEXT_FRACTION * self.present_count
        ):
            return False
        if self.value_counts is None:
            return True
        distinct = sum(cells.is_scalar(cells.split_unit(value)[0]) for value in self.value_counts)
        is_diverse = distinct > min(_LOW_CARDINALITY, parsed_count / 2) or not self.is_integer
        return is_diverse and distinct > len(counts)

    def _check_cells(self, encoder: ScalarEncoder, attempt: ParseAttempt, allow_text: bool) -> None:
        invalid = [(row_number, cell) for cell, row_number in attempt.unparseable.items()]
        remedy = "ignore the column or declare it categorical"
        if allow_text:
            is_date = isinstance(encoder, DateEncoder)
            dates = [(row, cell) for row, cell in invalid if is_date and cells.is_date(cell)]
            remedy = "state date_order (--date-order) as dmy or mdy" if dates else remedy
            rare = [
                (row, cell)
                for row, cell in invalid
                if encoder.get_token(cell) not in encoder.tokens
            ]
            # The only rare text, in the first row, is a second header such as a row of units.
            is_header = [row for row, _ in rare] == [1]
            invalid = dates or (
                rare if is_header or self.row_count < _MIN_IMPUTED_TEXT_ROWS else []
            )
        if attempt.first_infinite:
            invalid.append(attempt.first_infinite)
        if invalid:
            raise encoder.make_parse_error(*min(invalid), remedy)
        if not allow_text and (encoder.tokens or encoder.imputes_text):
            units = format_names(sorted(attempt.unit_counts))
            raise ValueError(f"column {self.name!r} mixes units ({units}); use one for all rows")
