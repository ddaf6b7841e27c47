"""Serialization of column encoders in model files (docs/model-format.md).

Every string of the format is a literal here, independent of the names of classes and attributes.
"""

import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from gpubp.preprocessing.categories import OneHotEncoder
from gpubp.preprocessing.dates import CYCLES, DateEncoder
from gpubp.preprocessing.encoders import (
    BooleanEncoder,
    ColumnEncoder,
    ConstantColumn,
    IdentifierColumn,
    IgnoredColumn,
    LeakedTargetColumn,
    NumberEncoder,
)
from gpubp.preprocessing.hashing import HashedEncoder

# Stored kind: the encoder's class, and the attribute values that the kind implies.
_KINDS: dict[str, tuple[type[ColumnEncoder], dict[str, Any]]] = {
    "identifier": (IdentifierColumn, {}),
    "constant": (ConstantColumn, {}),
    "ignored": (IgnoredColumn, {}),
    "target": (LeakedTargetColumn, {}),
    "number": (NumberEncoder, {}),
    "boolean": (BooleanEncoder, {}),
    "category": (OneHotEncoder, {}),
    "hashed": (HashedEncoder, {}),
    "date": (DateEncoder, {"order": ""}),
    "date-dmy": (DateEncoder, {"order": "dmy"}),
    "date-mdy": (DateEncoder, {"order": "mdy"}),
    "date-ymd": (DateEncoder, {"order": "ymd"}),
}
_EXCEL_DAY_ZERO = -2_209_075_200  # 1899-12-31, on which older models have a sheet's times of day
_MAX_ORIGIN_SECONDS = 6e10  # years 69 to 3871
_MAX_SCORES = 1000  # so that a small file cannot allocate much memory


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_list_of(value: Any, item_type: type) -> bool:
    return type(value) is list and all(type(item) is item_type for item in value)


# Stored key: the encoder's attribute, and a validator of the untrusted value.
_KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "name": ("name", lambda value: type(value) is str),
    "fill": ("imputed_value", _is_number),
    "flagged": ("has_missing_indicator", lambda value: type(value) is bool),
    "first_year": ("first_year", lambda value: type(value) is int and 0 < value < 9900),
    "origin": ("origin", lambda value: _is_number(value) and abs(value) < _MAX_ORIGIN_SECONDS),
    "cycles": ("cycles", lambda value: _is_list_of(value, str) and set(value) <= CYCLES.keys()),
    "categories": ("categories", lambda value: _is_list_of(value, str)),
    "pooled": ("has_other_input", lambda value: type(value) is bool),
    "lenient": ("lenient", lambda value: type(value) is bool),
    "rare": ("rare_checksums", lambda value: _is_list_of(value, int)),
    "missing": ("missing_fraction", _is_number),
    "unit": ("unit", lambda value: type(value) is str),
    "tokens": ("tokens", lambda value: _is_list_of(value, str)),
    "fill_text": ("imputes_text", lambda value: type(value) is bool),
    "fill_dash": ("imputes_dash", lambda value: type(value) is bool),
    "numeric": ("is_numeric", lambda value: type(value) is bool),
    "scores": ("score_count", lambda value: type(value) is int and 0 < value <= _MAX_SCORES),
    "values": ("value_table", lambda value: type(value) is str),
    "words": ("word_table", lambda value: type(value) is str),
}
_BASE64_KEYS = ("values", "words")


def get_kind(encoder: ColumnEncoder) -> str:
    """Return the `kind` string under which `encoder` is stored."""
    return next(
        kind
        for kind, (encoder_class, implied) in _KINDS.items()
        if type(encoder) is encoder_class and implied.items() <= vars(encoder).items()
    )


def serialize_encoder(encoder: ColumnEncoder) -> dict[str, Any]:
    """Return the JSON object of `encoder`. Attributes with their default values are omitted."""
    stored: dict[str, Any] = {"name": encoder.name, "kind": get_kind(encoder)}
    defaults = {field.name: field.default for field in fields(encoder)}
    for key, (attribute, _) in _KEYS.items():
        if attribute in defaults and (value := getattr(encoder, attribute)) != defaults[attribute]:
            value = b64encode(value).decode() if key in _BASE64_KEYS else value
            stored[key] = list(value) if isinstance(value, tuple) else value
    return stored


def deserialize_encoder(stored: Mapping[str, Any]) -> ColumnEncoder:
    """Invert `serialize_encoder`. Malformed input raises KeyError, TypeError or ValueError."""
    encoder_class, implied = _KINDS[stored["kind"]]
    attributes = dict(implied)
    for key in stored.keys() - {"kind"}:
        (attribute, is_valid), value = _KEYS[key], stored[key]
        if not is_valid(value):
            raise ValueError(f"{key} has the invalid value {value!r}")
        value = b64decode(value, validate=True) if key in _BASE64_KEYS else value
        attributes[attribute] = tuple(value) if isinstance(value, list) else value
    if encoder_class in (BooleanEncoder, DateEncoder) and "fill" not in stored:
        raise KeyError("fill")
    if encoder_class is DateEncoder and 0 <= stored["fill"] - _EXCEL_DAY_ZERO < 86_400:
        attributes["imputed_value"] = stored["fill"] - _EXCEL_DAY_ZERO
        attributes["origin"] = stored.get("origin", 0) - _EXCEL_DAY_ZERO
    if encoder_class is OneHotEncoder and not stored["categories"]:
        raise ValueError("categories is empty")
    encoder = encoder_class(**attributes)
    if isinstance(encoder, HashedEncoder):
        encoder.check_tables()
    return encoder
