"""Column encoders, and mean imputation of missing values. See also dates.py and categories.py."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from gpubp.preprocessing import cells
from gpubp.preprocessing.table import (
    Column,
    RowNumbers,
    TextColumn,
    drop_local_time,
    get_cell_text,
    is_datetime,
    truncate_text,
)

type Role = Literal["number", "time", "cycle", "flag", "category", "score"]
type CellParser = Callable[[str], float | None]  # returns None for an unparseable cell

ANY_UNIT = "*"


class Input(NamedTuple):
    """The description of one column of the input matrix."""

    name: str
    role: Role
    column: str  # the table column that it is derived from
    imputed_value: float | None = None  # its value where that column is missing


class ParsedColumn(NamedTuple):
    """A block of one column, as one number for each row."""

    values: np.ndarray
    missing_mask: np.ndarray | None = None  # rows whose value is imputed
    missing_count: int = 0
    unseen_categories: tuple[str, ...] = ()
    imputed_cells: tuple[str, ...] = ()  # unparseable text that was read as missing
    local_seconds: np.ndarray | None = None  # of dates, in their own time zones
    extra_inputs: np.ndarray | None = None  # shape (row_count, input_count)

    def slice_rows(self, start: int, stop: int) -> ParsedColumn:
        if stop - start >= len(self.values):
            return self
        arrays = {k: v[start:stop] for k, v in self._asdict().items() if isinstance(v, np.ndarray)}
        return self._replace(**arrays)  # type: ignore[arg-type]


@dataclass(frozen=True)
class ColumnEncoder:
    """A fitted transformation of one table column to zero or more inputs."""

    name: str
    missing_fraction: float = field(default=0.0, kw_only=True)  # in training, to two decimals

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        return ()

    @cached_property
    def width(self) -> int:
        return len(self.inputs)

    @property
    def accepts_numbers(self) -> bool:
        """Whether a numeric matrix could hold the raw column."""
        return True

    def describe_inputs(self) -> list[str]:
        """Return sentences that specify the inputs, for users of an exported model."""
        return []

    def get_dtype(self, source_dtype: np.dtype) -> np.dtype:
        """Return a dtype that holds the inputs of a column of `source_dtype`."""
        return source_dtype

    def parse_column(self, column: Column, row_numbers: RowNumbers) -> ParsedColumn:
        raise NotImplementedError

    def write_inputs(self, parsed: ParsedColumn, out: np.ndarray) -> None:
        """Write the inputs to `out`, of shape (width, row_count)."""
        raise NotImplementedError


class IdentifierColumn(ColumnEncoder):
    """Excluded: an identifier or a text that does not predict the target, or a row number."""


class ConstantColumn(ColumnEncoder):
    """Excluded: it is empty, or has a single category."""


class IgnoredColumn(ColumnEncoder):
    """Excluded by the `ignore` parameter."""


class LeakedTargetColumn(ColumnEncoder):
    """Excluded to prevent target leakage."""


@dataclass(frozen=True)
class ScalarEncoder(ColumnEncoder):
    """Parses each cell as one number, with imputation of missing values."""

    imputed_value: float | None = None  # the training mean; if None, a missing value is an error
    has_missing_indicator: bool = False  # a last input is 1 where the value is missing
    tokens: tuple[str, ...] = ()  # frequent text or further units; each adds a 0/1 input
    imputes_text: bool = False  # other unparseable text is a missing value, not an error
    expected_value: ClassVar[str]  # for error messages

    def make_cell_parser(self, text: TextColumn) -> CellParser:
        raise NotImplementedError

    def _make_value_inputs(self) -> list[Input]:
        raise NotImplementedError

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        indicator = Input(f"{self.name} (missing)", "flag", self.name)
        tokens = [Input(f"{self.name}={token}", "category", self.name) for token in self.tokens]
        indicators = [indicator] if self.has_missing_indicator else []
        return (*self._make_value_inputs(), *tokens, *indicators)

    def get_dtype(self, source_dtype: np.dtype) -> np.dtype:
        return np.result_type(source_dtype, np.float32) if self.tokens else source_dtype

    def get_token(self, cell: str) -> str:
        """Return the form in which `cell` is compared with `tokens`."""
        return cells.normalize_name(cell)

    def describe_inputs(self) -> list[str]:
        indicator = "COLUMN (missing) is 1 where the column has no value, and otherwise 0."
        token = "COLUMN=TEXT is 1 where the cell is that text or has that unit, and otherwise 0."
        return [token] * bool(self.tokens) + [indicator] * self.has_missing_indicator

    def parse_text(self, text: TextColumn) -> tuple[np.ndarray, np.ndarray]:
        """Return the value of each of `text.values` (or NaN), and a mask of unparseable ones."""
        values = np.array(list(map(self.make_cell_parser(text), text.values)), np.float64)
        unparseable = np.isnan(values)
        for code in np.flatnonzero(unparseable).tolist():
            unparseable[code] = cells.normalize_text(text.values[code]) not in cells.MISSING_TOKENS
        return values, unparseable

    def _parse_leniently(self, text: TextColumn) -> tuple[np.ndarray, np.ndarray]:
        """Extend `parse_text` by the formats that are accepted once the column's type is known."""
        return self.parse_text(text)

    def _parse_array(self, column: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values, and a mask of the rows of another type (None if there can be none)."""
        if is_datetime(column):
            return np.full(len(column), np.nan), ~np.isnat(drop_local_time(column))
        return column, None

    def make_parse_error(
        self, row_number: int, cell: str, remedy: str = "ignore the column"
    ) -> ValueError:
        return ValueError(
            f"row {row_number} of column {self.name!r} holds {truncate_text(cell)!r} where "
            f"{self.expected_value} is expected; correct or empty the cell, remove the row if it "
            f"is not data, or {remedy}"
        )

    def parse_column(self, column: Column, row_numbers: RowNumbers) -> ParsedColumn:
        parsed = self._parse_values(column, row_numbers)
        if not ((self.tokens or self.imputes_text) and isinstance(column, TextColumn)):
            return parsed
        cell_tokens = np.array(list(map(self.get_token, column.values)), object)
        is_token = cell_tokens[:, None] == np.array(self.tokens, object)
        codes = np.unique(column.codes[parsed.missing_mask]).tolist()
        imputed = (column.values[code] for code in codes if not is_token[code].any())
        reported = tuple(cell for cell in imputed if cell.strip() not in cells.MISSING_TOKENS)
        return parsed._replace(extra_inputs=is_token[column.codes], imputed_cells=reported)

    def _is_imputed_text(self, cell: str) -> bool:
        return self.imputes_text or self.get_token(cell) in self.tokens

    def _parse_values(self, column: Column, row_numbers: RowNumbers) -> ParsedColumn:
        invalid: np.ndarray | None
        if isinstance(column, TextColumn):
            distinct, unparseable = self._parse_leniently(column)
            for code in np.flatnonzero(unparseable).tolist():
                unparseable[code] = not self._is_imputed_text(column.values[code])
            values, invalid = distinct[column.codes], unparseable[column.codes]
        else:
            values, invalid = self._parse_array(column)
        if invalid is None and (values.dtype.kind != "f" or np.isfinite(values).all()):
            return ParsedColumn(values)
        invalid = np.isinf(values) if invalid is None else invalid | np.isinf(values)
        if invalid.any():
            row = int(invalid.argmax())
            raise self.make_parse_error(row_numbers[row], get_cell_text(column, row))
        return self._impute_missing(values, row_numbers)

    def _impute_missing(self, values: np.ndarray, row_numbers: RowNumbers) -> ParsedColumn:
        """Apply mean imputation: replace each NaN by `imputed_value`."""
        missing = np.isnan(values)
        if self.imputed_value is None and missing.any():
            raise ValueError(
                f"row {row_numbers[int(missing.argmax())]} of column {self.name!r} is empty, and a "
                "model trained on a plain matrix has no imputed value; supply the value"
            )
        imputed = np.where(missing, np.float64(self.imputed_value or 0), values)
        return ParsedColumn(imputed, missing, int(missing.sum()))

    def write_inputs(self, parsed: ParsedColumn, out: np.ndarray) -> None:
        out[0] = parsed.values
        if self.tokens:
            stop = self.width - self.has_missing_indicator
            is_token = 0 if parsed.extra_inputs is None else parsed.extra_inputs.T
            out[stop - len(self.tokens) : stop] = is_token
        if self.has_missing_indicator:
            out[-1] = 0 if parsed.missing_mask is None else parsed.missing_mask


@dataclass(frozen=True)
class NumberEncoder(ScalarEncoder):
    unit: str = ""  # that a cell may have, or ANY_UNIT; see `cells.split_unit`
    imputes_dash: bool = False  # " - " is missing, not 0; True only in model files of format 1
    expected_value = "a finite number"

    @property
    def is_plain(self) -> bool:
        """Whether training had only numbers without a unit, and missing values."""
        return not (self.unit or self.tokens or self.imputes_text)

    def get_token(self, cell: str) -> str:
        return cells.split_unit(cell)[1] or super().get_token(cell)

    def make_cell_parser(self, text: TextColumn) -> CellParser:
        mark = text.decimal_mark or cells.infer_decimal_mark(text.values) or "."
        units = {self.unit, *self.tokens} - {""}

        def parse_cell(cell: str) -> float | None:
            if self.imputes_dash and cell.strip() == "-":
                return None
            value = cells.parse_number(cell, mark)
            if value is not None or not units:
                return value
            number, unit = cells.split_unit(cell)
            is_accepted = unit and (unit in units or self.unit == ANY_UNIT)
            return cells.parse_number(number, mark) if is_accepted else None

        return parse_cell

    def describe_inputs(self) -> list[str]:
        return [f"{self.name} is in {self.unit}."] * bool(self.unit) + super().describe_inputs()

    def _make_value_inputs(self) -> list[Input]:
        return [Input(self.name, "number", self.name, self.imputed_value)]


class BooleanEncoder(ScalarEncoder):
    expected_value = "true or false"

    def make_cell_parser(self, text: TextColumn) -> CellParser:
        return cells.parse_boolean

    def _make_value_inputs(self) -> list[Input]:
        return [Input(self.name, "flag", self.name, self.imputed_value)]

    def _parse_leniently(self, text: TextColumn) -> tuple[np.ndarray, np.ndarray]:
        """Also accept 0 and 1."""
        values, unparseable = self.parse_text(text)
        if not unparseable.any():
            return values, unparseable
        numbers, _ = NumberEncoder(self.name).parse_text(text)
        return np.where(unparseable, numbers, values), unparseable & (numbers != 0) & (numbers != 1)
