"""Transcoding of text files to UTF-8, which Arrow's parsers require."""

import codecs

import numpy as np
import pyarrow as pa

from gpubp.io.data_file import Buffer, DataFile
from gpubp.utils.logs import log_message
from gpubp.utils.memory import require_memory

# Those that Excel and Windows write. A numeric table has too little text to detect any others.
_CANDIDATE_ENCODINGS = ["cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_SAMPLE_BYTES = 1000


def _is_utf8(data: Buffer) -> bool:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    text = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)])
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:
        return False
    sample = data[:_SAMPLE_BYTES]
    return 4 * sample.count(0) <= len(sample)  # UTF-16 can be valid UTF-8, but with many NULs


def read_as_utf8(file: DataFile, text_encoding: str | None) -> Buffer:
    """Return the contents as UTF-8, possibly with a byte-order mark. None detects the encoding."""
    data = file.map_contents()
    if (text_encoding is None or codecs.lookup(text_encoding).name == "utf-8") and _is_utf8(data):
        return data
    require_memory(6 * len(data), f"decoding {file}", "save it as UTF-8")
    if text_encoding:
        try:
            return str(data, text_encoding).encode()
        except UnicodeError as error:
            raise ValueError(
                f"{file} is not {text_encoding} text ({error}); check --text-encoding"
            ) from None
    import charset_normalizer

    # No threshold: the library's score is calibrated for prose, not for tables.
    detected = charset_normalizer.from_bytes(
        data[:], cp_isolation=_CANDIDATE_ENCODINGS, threshold=np.inf, preemptive_behaviour=False
    ).best()
    if detected is None or "\0" in str(detected)[:_SAMPLE_BYTES]:
        raise ValueError(
            f"{file} is not text in UTF-8, UTF-16 or Windows-1252, nor any other format that "
            "gpubp reads; if it is text, name its encoding with --text-encoding"
        )
    if detected.encoding == "cp1252":
        log_message(f"{file} is not UTF-8; read as Windows-1252 (--text-encoding overrides).")
    return str(detected).encode()
