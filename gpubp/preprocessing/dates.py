"""The encoder of dates: Unix time, and the calendar features hour, weekday and day of year."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from gpubp.preprocessing import cells
from gpubp.preprocessing.encoders import CellParser, Input, ParsedColumn, ScalarEncoder
from gpubp.preprocessing.table import (
    Column,
    RowNumbers,
    TextColumn,
    drop_local_time,
    is_datetime,
    to_text,
)

_DAY_SECONDS = 86_400
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday
_UTC_OFFSET = re.compile(r":[\d.]+ ?[-+]\d")

type Ranges = dict[str, tuple[float, float]]  # minimum and maximum of "seconds" and of each cycle


class Cycle(NamedTuple):
    """A periodic calendar feature."""

    period_seconds: float
    compute_phase: Callable[[np.ndarray], np.ndarray]  # from finite Unix times
    imputed_value: float  # the midpoint of the phases
    description: str


def _compute_days(seconds: np.ndarray) -> np.ndarray:
    return np.floor(seconds / _DAY_SECONDS).astype(np.int64)  # // and % are slow on floats


def _compute_hour(seconds: np.ndarray) -> np.ndarray:
    return (seconds - _DAY_SECONDS * _compute_days(seconds)) / 3600


def _compute_weekday(seconds: np.ndarray) -> np.ndarray:
    return (_compute_days(seconds) + _EPOCH_WEEKDAY) % 7


def _compute_day_of_year(seconds: np.ndarray) -> np.ndarray:
    days = _compute_days(seconds).astype("M8[D]")
    return (days - days.astype("M8[Y]")).astype(np.float64)


# The keys are stored in model files.
CYCLES = {
    "hour": Cycle(
        _DAY_SECONDS, _compute_hour, 12.0, "the hours since midnight, with their fraction"
    ),
    "weekday": Cycle(7 * _DAY_SECONDS, _compute_weekday, 3.0, "0 on Monday and 6 on Sunday"),
    "day of year": Cycle(
        365 * _DAY_SECONDS, _compute_day_of_year, 182.0, "0 on the first of January"
    ),
}


def to_seconds(dates: np.ndarray) -> np.ndarray:
    return (dates.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _to_local_seconds(column: Column, seconds: np.ndarray) -> np.ndarray:
    """Convert the column's Unix times `seconds` to local time, in rows that have a time zone."""
    if isinstance(column, np.ndarray):
        local = to_seconds(column[:, 1]) if column.ndim == 2 else seconds
    else:
        distinct = [
            cells.parse_date(value, local=True) if _UTC_OFFSET.search(value) else None
            for value in column.values
        ]
        local = np.array(distinct, np.float64)[column.codes]
    return np.where(np.isnan(local), seconds, local)


def compute_ranges(column: Column, seconds: np.ndarray) -> Ranges:
    """Return the ranges of a column of dates whose Unix times are `seconds`."""
    finite = np.isfinite(seconds)
    local = _to_local_seconds(column, seconds)[finite]
    phases = {name: cycle.compute_phase(local) for name, cycle in CYCLES.items()}
    arrays = {"seconds": seconds[finite]} | phases if finite.any() else {}
    return {name: (float(array.min()), float(array.max())) for name, array in arrays.items()}


@dataclass(frozen=True)
class DateEncoder(ScalarEncoder):
    """Encodes a date, a time of day or both. `imputed_value` and `origin` are Unix times."""

    order: str = ""  # "dmy" or "mdy" for 01/02/2024, if it is known; "ymd" for 20240131
    first_year: int = 1969  # start of the century that contains two-digit years
    origin: float = 0.0  # subtracted from the Unix time
    cycles: tuple[str, ...] = ()  # keys of CYCLES; each adds an input
    expected_value = "an unambiguous date, such as 2024-01-31,"

    @property
    def accepts_numbers(self) -> bool:
        return self.order == "ymd"

    def _is_imputed_text(self, cell: str) -> bool:
        return super()._is_imputed_text(cell) and not cells.is_date(cell)

    def make_cell_parser(self, text: TextColumn) -> CellParser:
        return partial(cells.parse_date, order=self.order, first_year=self.first_year)

    def _make_value_inputs(self) -> list[Input]:
        name = self.name
        cycles = [
            Input(f"{name} ({c})", "cycle", name, CYCLES[c].imputed_value) for c in self.cycles
        ]
        return [Input(name, "time", name, (self.imputed_value or 0) - self.origin), *cycles]

    def describe_inputs(self) -> list[str]:
        start = "A date is its seconds since 1970."
        if self.origin:
            origin = datetime.fromtimestamp(self.origin, UTC)
            start = f"{self.name} is in seconds since {origin:%Y-%m-%d %H:%M:%S} UTC."
        cycles = [f"COLUMN ({c}) is {CYCLES[c].description}, in local time." for c in self.cycles]
        return [start, *cycles, *super().describe_inputs()]

    def get_dtype(self, source_dtype: np.dtype) -> np.dtype:
        return np.dtype(np.float64)

    def _parse_leniently(self, text: TextColumn) -> tuple[np.ndarray, np.ndarray]:
        """If training did not determine `order`, infer it from `text`."""
        values, unparseable = self.parse_text(text)
        if self.order in ("dmy", "mdy") or not unparseable.any():
            return values, unparseable
        attempts = [replace(self, order=order).parse_text(text) for order in ("dmy", "mdy")]
        successful = [attempt for attempt in attempts if not attempt[1].any()]
        return successful[0] if len(successful) == 1 else (values, unparseable)

    def _parse_array(self, column: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if is_datetime(column):
            return to_seconds(drop_local_time(column)), None
        if self.order != "ymd":
            return column, ~np.isnan(column)
        text = to_text(column)
        values, unparseable = self.parse_text(text)
        return values[text.codes], unparseable[text.codes]

    def has_two_digit_years(self, text: TextColumn) -> bool:
        earlier = replace(self, first_year=self.first_year - 100)
        return bool((earlier.parse_text(text)[0] < self.parse_text(text)[0]).any())

    def parse_column(self, column: Column, row_numbers: RowNumbers) -> ParsedColumn:
        parsed = super().parse_column(column, row_numbers)
        local_seconds = _to_local_seconds(column, parsed.values) if self.cycles else None
        return parsed._replace(local_seconds=local_seconds)

    def write_inputs(self, parsed: ParsedColumn, out: np.ndarray) -> None:
        super().write_inputs(parsed, out)
        for index, name in enumerate(self.cycles, start=1):
            assert parsed.local_seconds is not None
            out[index] = CYCLES[name].compute_phase(parsed.local_seconds)
            if parsed.missing_mask is not None:
                out[index, parsed.missing_mask] = CYCLES[name].imputed_value
        out[0] -= self.origin
