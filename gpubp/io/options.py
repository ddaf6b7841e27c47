"""Options that override the detection of a data file's format."""

import codecs
from dataclasses import dataclass

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. A field that is None is detected."""

    header: bool | None = None  # whether the first row names the columns
    separator: str | None = None  # one character, "tab" or "space" (any whitespace)
    decimal: str | None = None  # "." or ","
    text_encoding: str | None = None  # any Python codec name, such as "cp1251"
    sheet: str | None = None  # of a workbook
    x_name: str | None = None  # the arrays of inputs and of targets in a .mat or .npz file
    y_name: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator.lower(), self.separator)
            if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
                raise ValueError(
                    f"the separator must be one ASCII character, tab or space, not {separator!r}"
                )
            object.__setattr__(self, "separator", separator)
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")
        if self.text_encoding is not None:
            try:
                "".encode(codecs.lookup(self.text_encoding).name)
            except LookupError:
                raise ValueError(
                    f"there is no text encoding {self.text_encoding!r}; give a name such as "
                    "utf-8, cp1251 or shift_jis"
                ) from None
