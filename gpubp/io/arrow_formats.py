"""Readers of Arrow IPC (Feather) and JSON Lines, which have their own schema and are read whole."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import pyarrow as pa

from gpubp.io.data_file import Buffer, DataFile, translate_errors
from gpubp.io.observations import validate_observations
from gpubp.preprocessing.arrow import ArrowSource, expand_lists
from gpubp.preprocessing.table import Table, find_columns
from gpubp.utils.memory import require_memory

_MAX_RECORD_BYTES = 1 << 22
_MEMORY_ADVICE = "convert it to Parquet, which is read in blocks"
_JSON_FORMAT = "JSON Lines with one type in each column"
_JSON_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_JSON_KEY = re.compile(rb"(" + _JSON_STRING + rb")\s*:|" + _JSON_STRING)
_JSON_NON_FINITE = re.compile(_JSON_STRING + rb"(?:[^\"NI]*+" + _JSON_STRING + rb")*+|NaN|Infinity")
_JSON_SAMPLE_LINES = 100
_MAX_CELLS_PER_VALUE, _MAX_UNCHECKED_CELLS = 100, 10**7


def get_column_names(schema: pa.Schema) -> list[str]:
    """Return the names with a pandas index first; stored last, it would be the default target."""
    names = schema.names
    find_columns(names, names)  # raises for a duplicate name
    index = [n for n in (schema.pandas_metadata or {}).get("index_columns", ()) if n in names]
    return [name for name in dict.fromkeys([*index, *names]) if "__index_level_" not in name]


def _wrap_arrow_table(
    file: DataFile, cells: pa.Table, unexpanded: Collection[str], untyped: bool = False
) -> Table:
    cells = expand_lists(cells.select(get_column_names(cells.schema)), unexpanded)
    table = Table.from_source(ArrowSource(cells), cells.column_names, len(cells), untyped=untyped)
    validate_observations(table, str(file))
    return table


def read_feather(file: DataFile, unexpanded: Collection[str] = ()) -> Table:
    """Read an IPC file or stream. `unexpanded` is as for `expand_lists`."""
    contents = pa.py_buffer(file.map_contents())
    require_memory(len(contents), f"reading {file}", _MEMORY_ADVICE)
    is_file = contents[:6].to_pybytes() == b"ARROW1"
    with translate_errors(file, "Feather or an Arrow stream"):
        table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(contents).read_all()
        table.validate(full=True)  # the format has no checksum, and Arrow does not check offsets
    return _wrap_arrow_table(file, table, unexpanded)


def _replace_nan(file: DataFile, text: Buffer) -> Buffer:
    """Replace the NaN that Python's json module writes, which Arrow rejects, by null."""

    def replace_token(match: re.Match[bytes]) -> bytes:
        if match[0] == b"Infinity":
            line = text[: match.start()].count(b"\n") + 1
            raise ValueError(f"line {line} of {file} holds Infinity; write a finite number or null")
        return b"null" if match[0] == b"NaN" else match[0]

    has_tokens = text.find(b"NaN") >= 0 or text.find(b"Infinity") >= 0
    return _JSON_NON_FINITE.sub(replace_token, text) if has_tokens else text


def _check_density(file: DataFile, text: Buffer) -> None:
    """Raise if the table, with a cell for each key in each row, is far larger than the file."""
    keys: set[bytes] = set()
    row_count = value_count = 0
    for block in re.finditer(rb"(?:[^\n]++\n*){1,1000}", text):
        block_keys = list(filter(None, _JSON_KEY.findall(block[0])))
        keys.update(block_keys)
        row_count, value_count = (
            row_count + len(block[0].splitlines()),
            value_count + len(block_keys),
        )
    if row_count * len(keys) > max(_MAX_UNCHECKED_CELLS, _MAX_CELLS_PER_VALUE * value_count):
        raise ValueError(
            f"{file} has {len(keys):,} different keys but {value_count / row_count:.3g} in an "
            f"average row; above {_MAX_UNCHECKED_CELLS:,} cells, a row must have at least 1 in "
            f"{_MAX_CELLS_PER_VALUE} of the keys, so remove the rare keys or store them as values"
        )
    require_memory(8 * row_count * len(keys), f"reading {file}", _MEMORY_ADVICE)


def _parse_json(text: Buffer, schema: pa.Schema | None = None) -> pa.Table:
    import pyarrow.json

    behavior = "infer" if schema is None else "error"
    return pyarrow.json.read_json(
        pa.BufferReader(pa.py_buffer(text)),
        pyarrow.json.ReadOptions(block_size=_MAX_RECORD_BYTES),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=behavior),
    )


def _sample_lines(text: Buffer) -> list[bytes]:
    """Return evenly spaced lines, starting with the first."""
    lines, start = [], 0
    while start < len(text):
        end = text.find(b"\n", start) + 1 or len(text)
        lines.append(text[start:end])
        start = text.find(b"\n", end - 1 + len(text) // _JSON_SAMPLE_LINES) + 1 or len(text)
    return lines


def _order_columns(table: pa.Table, sample: list[bytes]) -> pa.Table:
    """Put last the key that most often ends a row, since the last column is the default target."""
    rows = (list(filter(None, _JSON_KEY.findall(line))) for line in sample)
    counts = Counter(keys[-1][1:-1].decode() for keys in rows if keys)
    last = [key for key, _ in counts.most_common(1)]
    return table.select(sorted(table.column_names, key=lambda name: name in last))


def read_json_lines(file: DataFile, text: Buffer, unexpanded: Collection[str]) -> Table:
    require_memory(2 * len(text), f"reading {file}", _MEMORY_ADVICE)
    table, sample = None, _sample_lines(text)
    # If the sample's schema fits all rows, the cost is linear, and no slower scan is needed.
    with suppress(pa.ArrowException):
        table = _parse_json(text, _parse_json(b"\n".join(sample)).schema)
    if table is None:
        text = _replace_nan(file, text)
        _check_density(file, text)
        with translate_errors(file, _JSON_FORMAT):
            table = _parse_json(text)
    table = _order_columns(table, sample)
    return _wrap_arrow_table(file, table, unexpanded, untyped=True)  # many programs quote numbers
