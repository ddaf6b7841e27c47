"""`DateEncoder` as ONNX nodes. The input is text: unlike a Unix time, it has the local time too."""

import numpy as np

from gpubp.exporters import onnx_text
from gpubp.exporters.onnx_builder import GraphBuilder
from gpubp.preprocessing.dates import DateEncoder

_MONTH, _DAY = "(0?[1-9]|1[0-2])", r"(0?[1-9]|[12]\d|3[01])"
_ISO_DATE = rf"\d{{4}}-{_MONTH}-{_DAY}"
# By `DateEncoder.order`: a further accepted pattern, and the indices of its year, month and day.
_SLASHED_DATES = {
    "dmy": (rf"{_DAY}/{_MONTH}/\d{{4}}", (2, 1, 0)),
    "mdy": (rf"{_MONTH}/{_DAY}/\d{{4}}", (2, 0, 1)),
}
_TIME = r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?"
_OFFSET = r"[-+]([01]\d|2[0-3]):?[0-5]\d"
_EPOCH_DAYS = 719_162  # from 0001-01-01, a Monday, to 1970-01-01
# The days before each month, and before the next year: in a common year, and in a leap year.
_MONTH_STARTS = np.cumsum(
    [[0, 31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31] for february in (28, 29)], axis=1
)


def _add_fields(graph: GraphBuilder, text: str, pattern: str, defaults: str) -> list[str]:
    """Add three float64 numbers: the matches of `pattern` in `text` followed by `defaults`."""
    tokens = onnx_text.add_findall(graph, onnx_text.add_suffix(graph, text, defaults), pattern)
    return [graph.add_cast(graph.add_node("Gather", tokens, i, axis=1), float) for i in range(3)]


def _add_seconds(graph: GraphBuilder, text: str, pattern: str) -> str:
    fields = zip(_add_fields(graph, text, pattern, " 00 00 00"), (3600.0, 60.0, 1.0), strict=True)
    return graph.add_node("Sum", *(graph.add_node("Mul", x, unit) for x, unit in fields))


def _add_year_end(graph: GraphBuilder, year: str) -> str:
    """Add the number of days from 0001-01-01 to the end of `year`."""
    days = graph.add_node("Mul", year, 365)
    for operator, period in (("Add", 4), ("Sub", 100), ("Add", 400)):
        days = graph.add_node(operator, days, graph.add_node("Div", year, period))
    return days


def _add_days(graph: GraphBuilder, text: str, encoder: DateEncoder) -> tuple[str, str]:
    """Add the days since 0001-01-01, and the day of the year from 0, as int64."""
    date = onnx_text.add_search(graph, text, r"\d+[-/]\d+[-/]\d+")
    fields = _add_fields(graph, date, r"\d+", " 1970 1 1")
    if encoder.order in _SLASHED_DATES:
        pattern, indices = _SLASHED_DATES[encoder.order]
        is_slashed = onnx_text.add_match(graph, date, pattern)
        fields = [
            graph.add_node("Where", is_slashed, fields[index], field)
            for index, field in zip(indices, fields, strict=True)
        ]
    year, month, day = (graph.add_cast(field, np.int64) for field in fields)
    year_start = _add_year_end(graph, graph.add_node("Sub", year, 1))
    year_length = graph.add_node("Sub", _add_year_end(graph, year), year_start)
    row_start = graph.add_node("Mul", graph.add_node("Sub", year_length, 365), 13)
    index = graph.add_node("Add", row_start, month)  # in the flattened table
    month_end = graph.add_node("Gather", _MONTH_STARTS.ravel(), index)
    month_start = graph.add_node("Gather", _MONTH_STARTS.ravel(), graph.add_node("Sub", index, 1))
    day_of_year = graph.add_node("Add", month_start, graph.add_node("Sub", day, 1))
    is_valid = graph.add_node("Less", day_of_year, month_end)
    message = f"column {encoder.name!r} requires a day that its month has"
    day_of_year = graph.add_assertion(day_of_year, is_valid, message)
    return graph.add_node("Add", year_start, day_of_year), day_of_year


def add_date_inputs(graph: GraphBuilder, encoder: DateEncoder) -> list[str]:
    """Add a float64 tensor of shape (row_count,) for each of `encoder.inputs`."""
    name, date = encoder.name, _ISO_DATE
    if encoder.order in _SLASHED_DATES:
        date += "|" + _SLASHED_DATES[encoder.order][0]
    cell = f"(({date})([T ]{_TIME}(Z|{_OFFSET})?)?|{_TIME})?"
    message = f"column {name!r} requires an ISO 8601 date or time, such as 2024-01-31T09:30:00"
    text = graph.add_assertion(name, onnx_text.add_match(graph, name, cell), message)
    days, day_of_year = _add_days(graph, text, encoder)
    time = _add_seconds(graph, onnx_text.add_search(graph, text, _TIME), r"[\d.]+")
    zone = onnx_text.add_search(graph, text, f"{_OFFSET}$")
    sign = graph.add_node("Where", onnx_text.add_match(graph, zone, "-.*"), 1.0, -1.0)
    correction = graph.add_node("Mul", sign, _add_seconds(graph, zone, r"\d\d"))
    midnight = graph.add_node("Mul", graph.add_node("Sub", days, _EPOCH_DAYS), 86_400)
    seconds = graph.add_node("Sum", graph.add_cast(midnight, float), correction, time)
    phases = {
        "hour": lambda: graph.add_node("Div", time, 3600.0),
        "weekday": lambda: graph.add_cast(graph.add_node("Mod", days, 7), float),
        "day of year": lambda: graph.add_cast(day_of_year, float),
    }
    values = [graph.add_node("Sub", seconds, float(encoder.origin))]
    values += [phases[cycle]() for cycle in encoder.cycles]
    is_missing = graph.add_node("Equal", text, graph.add_literal("", object))
    inputs = [
        graph.add_node("Where", is_missing, float(spec.imputed_value or 0), value)
        for spec, value in zip(encoder.inputs, values, strict=False)
    ]
    return [*inputs, graph.add_cast(is_missing, float)] if encoder.has_missing_indicator else inputs
