"""Parsers for a single text cell: numbers, booleans, dates and missing values."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

MISSING_TOKENS = frozenset(
    variant
    for token in ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-")
    for variant in (token, token.upper(), token.title())
) | {"NaN", "NaT", ".", "--", "\\N"}

_DIGIT = re.compile(r"\d")
_FORMATTED_NUMBER = re.compile(
    r"([-+]?)[$€£¥₹]? *([-+]?[\d.,](?:[\d.,' ]*\d)?(?:[eE][-+]?\d+)?) ?([%$€£]?)"
)
_ACCOUNTING_NEGATIVE = re.compile(r"([$€£¥₹]?) *\((.*)\)")
_NUMBER_BY_DECIMAL_MARK = {
    ".": re.compile(r"[-+]?([1-9]\d{0,2}([,' ]\d{3})+|\d*)(\.\d+)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?([1-9]\d{0,2}([.' ]\d{3})+|\d*)(,\d+)?([eE][-+]?\d+)?"),
}
# Spreadsheets' accounting formats write 0 as a dash, beside a currency sign or between spaces.
_ACCOUNTING_ZERO = re.compile(r" +- +| *[$€£¥₹] *- *| *- *[$€£¥₹] *")
_CURRENCY = (
    r"[A-Z]{0,3}[$¢-¥฿\u20a0-\u20c0]|(?:Rs|Rp|RM|[Kk]r|Fr|S/|zł)\.?|USD|EUR|GBP|JPY|CNY|RMB|INR|CHF"
    r"|CAD|AUD|NZD|BRL|MXN|SEK|NOK|DKK|PLN|CZK|HUF|RUB|TRY|ZAR|KRW|SGD|HKD|AED|SAR|IDR|NGN|KES"
    r"|(?:R|[A-Z]{3} )(?= ?[\d ]+[.,]\d)"  # other codes, unless they may prefix an identifier
)
_QUANTITY = re.compile(
    rf"(?P<sign>[-+(\N{{MINUS SIGN}}]?)(?P<prefix>{_CURRENCY}|[<>]=?|[≤≥~])? *"
    r"(?P<number>[-+(\N{MINUS SIGN}]?\.?\d(?:[\d.,' ]*\d)?(?:[eE][-+]?\d+)?) *"
    r"(?P<suffix>[+']|[$¢-¥\u20a0-\u20c0]\S{0,8}"
    r"|(?:°|[^\W\d_])(?:[^\W\d_]|/10{1,3}|[ /°%.$]){0,14}[23]?)?"
    r"(?P<closing>\)?)"
)
_MAX_QUANTITY_LENGTH = 50
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{8}(T\d| \d\d:)")
_COMPACT_DATE = re.compile(r"(1[89]|2[01])\d{6}(\d{4}|\d{6})?(\.0)?")  # 20240131, 202401311430
_WEEKDAY = re.compile(r"^(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]{0,6}[.,]* +")
# Ordinal suffixes, the words in "6th of January at 9:00", and the ends of abbreviated months.
_DATE_FILLER = re.compile(r"(?<=\d)(ST|ND|RD|TH)\b| (OF|AT)\b|(?<=SEP)T\b\.?|(?<=[A-Z]{3})\.(?= )")
_SAS_DATE = re.compile(r"(\d\d?)([A-Z]{3})(\d{4})")  # 31JAN2024
_MONTH_AND_YEAR = re.compile(r"([A-Z]{3,9})([- ])(\d{4})")
# The formats of e-mail, HTTP and C's ctime, in which a zone or the year follows the time.
_RFC_DATE = re.compile(
    r"(\d\d? [A-Z]{3} \d{4}|[A-Z]{3} \d\d?) \d\d:\d\d:\d\d ((GMT|UTC|[-+]\d{4})( \d{4})?|\d{4})"
)
_MAX_DATE_LENGTH = 60
_TIME_OF_DAY = re.compile(r"(?:^|[ T,]+)(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([AP]M)?$")
_CALENDAR_DATE = re.compile(r"(\d{1,4}|[A-Z]{3,9})([-/. ])(\d\d?|[A-Z]{3,9}),?\2(\d{1,4})")
_FORMAT_BY_ORDER = {"dmy": "%d %m %Y", "mdy": "%m %d %Y"}


def normalize_text(text: str) -> str:
    """Apply Unicode NFKC normalization, and strip whitespace and quotes."""
    return unicodedata.normalize("NFKC", text).strip().strip('"\0\x1a')


def normalize_name(name: str) -> str:
    """Return the key by which column names are compared, ignoring case and spacing."""
    return " ".join(normalize_text(name).casefold().split())


def is_missing(text: str) -> bool:
    return text.strip() in MISSING_TOKENS and not _ACCOUNTING_ZERO.fullmatch(text)


def _parse_by_decimal_mark(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark for which it is a valid number."""
    text = normalize_text(text).replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = "-" + "".join(negative.groups())
    elif text.endswith("-"):
        text = "-" + text[:-1]
    match = _FORMATTED_NUMBER.fullmatch(text)
    if not match:
        return {}
    digits, divisor = match[1] + match[2], 100 if match[3] == "%" else 1
    return {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", digits).replace(",", ".")) / divisor
        for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items()
        if pattern.fullmatch(digits)
    }


def parse_number(text: str, decimal_mark: str = ".") -> float | None:
    """Return the number in `text`, or None. `decimal_mark` resolves only cases such as 1,200."""
    if "_" not in text and (decimal_mark == "." or "." not in text):
        try:
            return float(text)
        except ValueError:
            pass
    if _ACCOUNTING_ZERO.fullmatch(text):
        return 0.0
    values = _parse_by_decimal_mark(text)
    return values.get(decimal_mark, next(iter(values.values()), None))


def split_unit(text: str) -> tuple[str, str]:
    """Return the number in `text` and its unit: ("12.5", "kg"), ("3", "R$") or ("0.5", "<").

    The unit is singular. Without one, the result is `text` and "".
    """
    match = len(text) <= _MAX_QUANTITY_LENGTH and _QUANTITY.fullmatch(normalize_text(text))
    if not match or not (match["prefix"] or match["suffix"]):
        return text, ""
    suffix = (match["suffix"] or "").removesuffix(".")
    unit = (match["prefix"] or "").strip() + (
        suffix.removesuffix("s") if len(suffix) > 2 else suffix
    )
    is_plain_currency = len(unit) == 1 and parse_number(text) is not None
    number = match["sign"] + match["number"] + match["closing"]
    return (text, "") if is_plain_currency else (number, unit)


def depends_on_decimal_mark(text: str) -> bool:
    return len(set(_parse_by_decimal_mark(text).values())) > 1


def infer_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark of the first unambiguous number in `texts`, or None."""
    parsed = (_parse_by_decimal_mark(split_unit(t)[0]) for t in texts if "." in t or "," in t)
    return next((mark for marks in parsed if len(marks) == 1 for mark in marks), None)


def parse_boolean(text: str) -> float | None:
    return {"true": 1.0, "false": 0.0}.get(normalize_name(text))


def parse_date(
    text: str, order: str = "", first_year: int = 1969, local: bool = False
) -> float | None:
    """Return the Unix time of a date, a time of day or both, or None.

    `order` is "dmy" or "mdy"; without it, an ambiguous date gives None. "ymd" accepts 20240131. A
    two-digit year is in the century that starts at `first_year`. `local` discards the UTC offset.
    """
    text = normalize_text(text).upper()
    if len(text) > _MAX_DATE_LENGTH:
        return None
    if order == "ymd" and _COMPACT_DATE.fullmatch(text):
        text = f"{text[:8]}T{text.removesuffix('.0')[8:] or '00'}"
    if not _ISO_DATE.match(text):
        text = _DATE_FILLER.sub("", _WEEKDAY.sub("", " ".join(text.split())))
    if parsed := _parse_standard_date(text):
        return parsed.replace(tzinfo=UTC if local else parsed.tzinfo or UTC).timestamp()
    time = _TIME_OF_DAY.search(text)
    if not time:
        return _parse_day(text, order, first_year)
    hours = int(time[1]) % 12 + 12 * (time[4] == "PM") if time[4] else int(time[1])
    day = _parse_day(text[: time.start()], order, first_year) if time.start() else 0.0
    return None if day is None else day + 3600 * hours + 60 * int(time[2]) + float(time[3] or 0)


def _parse_standard_date(text: str) -> datetime | None:
    with suppress(ValueError):
        if _ISO_DATE.match(text):
            return datetime.fromisoformat(text.removesuffix(" UTC").removesuffix(" GMT"))
        if _RFC_DATE.fullmatch(text):
            from email.utils import parsedate_to_datetime

            return parsedate_to_datetime(text)
    return None


@lru_cache(maxsize=1 << 15)
def _parse_day(text: str, order: str, first_year: int) -> float | None:
    if month := _MONTH_AND_YEAR.fullmatch(text):
        text = f"1 {month[1]} {month[3]}"
    elif parts := _SAS_DATE.fullmatch(text):
        text = " ".join(parts.groups())
    match = _CALENDAR_DATE.fullmatch(text)
    if not match:
        return None
    first, mark, second, last = match.groups()
    if first.isalpha() or second.isalpha():
        formats = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"]
    elif mark == " " or (mark == "." and len(first) != 2 and 4 not in (len(first), len(last))):
        return None  # such as the version 1.2.10
    elif len(first) == 4:
        formats = ["%Y %m %d"]
    else:
        order = "dmy" if mark == "." else order
        formats = [f for name, f in _FORMAT_BY_ORDER.items() if order in (name, "", "ymd")]
    if len(last) == 2 and formats[0].endswith("%Y"):
        last = f"{first_year + (int(last) - first_year) % 100:04}"
    days = set()
    for date_format in formats:
        with suppress(ValueError):
            days.add(datetime.strptime(f"{first} {second} {last}", date_format).replace(tzinfo=UTC))
    return days.pop().timestamp() if len(days) == 1 else None


def is_scalar(text: str) -> bool:
    """Return whether `text` parses as a number, a boolean or a date."""
    if not _DIGIT.search(text):
        return normalize_name(text).lstrip("+-") in ("inf", "infinity") or (
            parse_boolean(text) is not None
        )
    return parse_number(text) is not None or is_date(text)


def is_compact_date(text: str) -> bool:
    return bool(_COMPACT_DATE.fullmatch(text))


def is_date(text: str) -> bool:
    """Return whether `text` is a date in either order of day and month."""
    return any(parse_date(text, order) is not None for order in _FORMAT_BY_ORDER)
