"""Schema inference: selects and fits each column's encoder from its statistics."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gpubp.preprocessing import cells, identifiers
from gpubp.preprocessing.categories import OneHotEncoder, compute_checksum, merge_variants
from gpubp.preprocessing.column_statistics import COMPACT_DATE, ColumnStatistics, compute_min_count
from gpubp.preprocessing.cross_fitting import MAX_ONE_HOT_CARDINALITY, Candidate
from gpubp.preprocessing.dates import CYCLES, DateEncoder
from gpubp.preprocessing.encoders import (
    ColumnEncoder,
    ConstantColumn,
    IdentifierColumn,
    IgnoredColumn,
    LeakedTargetColumn,
    NumberEncoder,
    ScalarEncoder,
)
from gpubp.preprocessing.hashing import MAX_CLEAR_CATEGORIES, HashedEncoder, hash_value
from gpubp.preprocessing.serialization import get_kind
from gpubp.preprocessing.table import format_names

_MIN_UNIQUE_ROWS, _UNIQUE_FRACTION = 8, 0.9  # of a short column that is hashed too
_MIN_CYCLE_PERIODS = 1.5  # with fewer, a cycle is confounded with the trend
_MIN_FLOAT32_STEPS = 10_000  # a time span with fewer distinct float32 values gets an origin
_MAX_TWO_DIGIT_YEAR_SPAN = 90  # a wider span has probably wrapped around the century
_ROW_NUMBER_MESSAGE = "Excluded as row numbers (to keep one, add _time or _rank to its name)"
_MESSAGE_BY_KIND = {
    "category": "Read as categories",
    "boolean": "Read as 0 or 1",
    "date": "Read as dates",
    "date-dmy": "Read as dates, day first",
    "date-mdy": "Read as dates, month first",
    "date-ymd": "Read as dates, year first",
    "hashed": "Read as hashed identifiers or text",
    "identifier": "Excluded as identifiers or text with no measurable effect on the target",
    "constant": "Excluded as empty or constant",
    "ignored": "Ignored as requested",
    "target": "Excluded for target leakage",
}


def _may_identify_rows(column: ColumnStatistics, values: Collection[str]) -> bool:
    """Return whether the distinct `values` of a text column must be stored as hashes."""
    min_count = 2 if identifiers.is_identifier_name(column.name) else _MIN_UNIQUE_ROWS
    is_unique = len(values) >= min_count and len(values) > _UNIQUE_FRACTION * column.present_count
    is_unique = is_unique and not column.categorical
    return len(values) > MAX_CLEAR_CATEGORIES or is_unique or identifiers.is_personal_data(values)


def _make_candidate(encoder: HashedEncoder, column: ColumnStatistics) -> Candidate:
    """A column with few enough values reports unseen ones, so it stores a checksum of each."""
    values = column.value_counts or Counter()
    if len(values) <= min(MAX_ONE_HOT_CARDINALITY, column.row_count / 2):
        hashes = {hash_value(value, encoder.is_numeric) for value in values}
        encoder = replace(encoder, rare_checksums=tuple(sorted(hashes)))
    return Candidate(encoder, column.categorical or 0 < len(values) <= MAX_CLEAR_CATEGORIES)


def _get_year(seconds: float) -> int:
    return 1970 + int(np.datetime64(int(seconds), "s").astype("M8[Y]").astype(int))


@dataclass
class SchemaInference:
    """Fits the encoders of a table, and records each transformation for the report."""

    derive_features: bool  # add missing indicators, "(other)" inputs and calendar features
    date_order: str | None = None
    # By column index. The training rows decide which of these are hashed, and with which inputs.
    candidates: dict[int, Candidate] = field(default_factory=dict)
    names_by_message: dict[str, list[str]] = field(default_factory=dict)

    def fit_encoders(
        self, columns: Sequence[ColumnStatistics], ignored: Collection[int], leaked: Collection[int]
    ) -> tuple[ColumnEncoder, ...]:
        encoders: list[ColumnEncoder] = []
        is_only_column = len(columns) - len({*ignored, *leaked}) == 1
        for index, column in enumerate(columns):
            if index in ignored or index in leaked:
                excluded = IgnoredColumn if index in ignored else LeakedTargetColumn
                encoders.append(excluded(column.name))
                continue
            encoder = self._fit_encoder(column, is_only_column)
            if isinstance(encoder, HashedEncoder):
                self.candidates[index] = _make_candidate(encoder, column)
            elif isinstance(encoder, NumberEncoder) and self._may_be_identifier(encoder, column):
                hashed = HashedEncoder(
                    column.name,
                    is_numeric=True,
                    imputed_value=encoder.imputed_value,
                    missing_fraction=encoder.missing_fraction,
                )
                self.candidates[index] = Candidate(hashed)
            encoders.append(encoder)
        return tuple(encoders)

    def _may_be_identifier(self, encoder: NumberEncoder, column: ColumnStatistics) -> bool:
        can_repeat = column.row_count > 2 * MAX_CLEAR_CATEGORIES
        return self.derive_features and encoder.is_plain and column.is_integer and can_repeat

    def format_report(self, encoders: Sequence[ColumnEncoder]) -> str:
        """Return the recorded messages, or "" if every column is used unchanged."""
        row_numbers = set(self.names_by_message.get(_ROW_NUMBER_MESSAGE, ()))
        for encoder in encoders:
            message = _MESSAGE_BY_KIND.get(get_kind(encoder))
            if message and encoder.name not in row_numbers:
                self.names_by_message.setdefault(message, []).append(encoder.name)
        recorded = self.names_by_message
        messages = sorted(recorded, key=[*_MESSAGE_BY_KIND.values(), *recorded].index)
        return " ".join(f"{message}: {format_names(recorded[message])}." for message in messages)

    def _record_message(self, message: str, column: ColumnStatistics) -> None:
        if column.name not in (names := self.names_by_message.setdefault(message, []))[-1:]:
            names.append(column.name)

    def _fit_encoder(self, column: ColumnStatistics, is_only_column: bool) -> ColumnEncoder:
        encoder = column.infer_scalar_type(allow_text=True, date_order=self.date_order)
        if encoder is None:
            return self._fit_categories(column)
        if isinstance(encoder, DateEncoder):
            return self._fit_dates(encoder, column)
        if not isinstance(encoder, NumberEncoder):
            return self._fit_imputation(encoder, column)
        is_plain = encoder.is_plain
        if is_plain and column.get_attempt(COMPACT_DATE).count == column.present_count:
            dates = self._fit_dates(replace(COMPACT_DATE, name=column.name), column)
            if dates.cycles:  # otherwise a matrix of raw columns would pass for an encoded one
                return dates
        integers = column.integers if is_plain and not is_only_column else None
        if integers and integers.is_row_number(column.name):
            self._record_message(_ROW_NUMBER_MESSAGE, column)
            return IdentifierColumn(column.name)
        if encoder.unit:
            self._record_message(f"Read as numbers in {encoder.unit!r}", column)
        return self._fit_imputation(encoder, column)

    def _fit_imputation[E: ScalarEncoder](self, encoder: E, column: ColumnStatistics) -> E:
        """Fit mean imputation and, if the column has missing values, a missing indicator."""
        attempt = column.get_attempt_of(encoder)
        mean, has_missing = attempt.total / attempt.count, attempt.count < column.row_count
        if encoder.tokens:
            self._record_message(f"Read as values and {format_names(encoder.tokens, 3)}", column)
        if has_missing:
            suffix = ", with a missing indicator" if self.derive_features else ""
            self._record_message(f"Missing values imputed with the mean{suffix}", column)
        return replace(
            encoder,
            imputed_value=mean if math.isfinite(mean) else 0.0,
            has_missing_indicator=self.derive_features and has_missing,
            missing_fraction=round(1 - attempt.count / column.row_count, 2),
        )

    def _fit_dates(self, encoder: DateEncoder, column: ColumnStatistics) -> DateEncoder:
        ranges = column.get_attempt_of(encoder).ranges
        encoder = self._fit_imputation(encoder, column)
        start, end = ranges["seconds"]
        start_year, end_year = _get_year(start), _get_year(end)
        if column.has_two_digit_years:
            if end_year - start_year > _MAX_TWO_DIGIT_YEAR_SPAN:
                raise ValueError(
                    f"column {column.name!r} has two-digit years whose century is ambiguous; "
                    "write them with four digits"
                )
            self._record_message(f"Two-digit years read as {start_year} to {end_year}", column)
        cycles = tuple(
            name
            for name, cycle in CYCLES.items()
            if self.derive_features
            and end - start >= _MIN_CYCLE_PERIODS * cycle.period_seconds
            and ranges[name][0] < ranges[name][1]
        )
        resolution = float(np.spacing(np.float32(abs(end))))
        origin = (
            float(math.floor(start)) if 0 < end - start < _MIN_FLOAT32_STEPS * resolution else 0.0
        )
        margin = (99 - (end_year - start_year)) // 2  # centres the century on the data
        first_year = min(max(start_year - margin, 1), 9899)
        return replace(encoder, first_year=first_year, origin=origin, cycles=cycles)

    def _count_categories(self, column: ColumnStatistics, values: Counter[str]) -> Counter[str]:
        """Return the row count of each category, keyed by its most frequent variant."""
        canonical = merge_variants(values)
        counts = Counter[str]()
        for value, count in sorted(values.items()):
            counts[cells.normalize_text(canonical[value])] += count
        if len(counts) < len(set(map(cells.normalize_text, values))):
            self._record_message("Variants of one category merged", column)
        if column.row_count > counts.total():  # blocks with only missing values are not text
            counts[""] += column.row_count - counts.total()
        return counts

    def _fit_categories(self, column: ColumnStatistics) -> ColumnEncoder:
        values, missing_fraction = column.value_counts, 1 - column.present_count / column.row_count
        hashed = HashedEncoder(column.name, missing_fraction=round(missing_fraction, 2))
        if values is None:
            return hashed
        counts = self._count_categories(column, values)
        if len(counts) < 2:
            return ConstantColumn(column.name)
        if _may_identify_rows(column, present := counts.keys() - cells.MISSING_TOKENS):
            is_numeric = all(cells.parse_number(value) is not None for value in present)
            return replace(hashed, is_numeric=is_numeric and column.categorical)
        frequent = {name for name in counts if counts[name] >= compute_min_count(column.row_count)}
        rare = counts.keys() - frequent
        if not (self.derive_features and frequent and len(rare) > 1):
            rare = set()
        if rare:
            self._record_message("Rare categories pooled", column)
        return OneHotEncoder(
            column.name,
            tuple(sorted(counts.keys() - rare)),
            has_other_input=bool(rare),
            lenient=True,
            rare_checksums=tuple(sorted(map(compute_checksum, rare))),
            missing_fraction=hashed.missing_fraction,
        )
