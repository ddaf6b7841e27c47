"""The facts about a sheet that calamine does not report, read from the workbook's XML."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree
from zipfile import ZipFile

type Position = tuple[int, int]  # 0-based row and column

_FORMULA_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"([^>]*)>\s*<f\b(?:[^>]*/>|[^<]*</f>)\s*(?:<v>([^<]*))?'
)
_ODF_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def _read_xlsx_sheet(archive: ZipFile, name: str) -> bytes:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == name)
    identifier = next(value for key, value in attributes.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(r.attrib["Target"] for r in relationships if r.get("Id") == identifier)
    return archive.read("xl/" + target.removeprefix("/").removeprefix("xl/"))


def find_uncached_formulas(archive: ZipFile, name: str) -> list[Position]:
    """Return the formula cells of the .xlsx sheet `name` that no application has calculated."""
    xml = _read_xlsx_sheet(archive, name)
    formulas = _FORMULA_CELL.findall(xml) if b"<f>" in xml or b"<f " in xml else []
    # XlsxWriter stores 0 for every formula, and requests a calculation on load.
    has_placeholders = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml") and all(
        value == b"0" for *_, value in formulas
    )
    return [
        (int(row) - 1, sum((code - 64) * 26**i for i, code in enumerate(letters[::-1])) - 1)
        for letters, row, attributes, value in formulas
        if has_placeholders or not (value or b't="str"' in attributes)  # a formula may give ""
    ]


def _get_count(element: ElementTree.Element, attribute: str) -> int:
    return int(element.get(f"{_ODF_TABLE}number-{attribute}", 1))


def iter_ods_merged_ranges(archive: ZipFile, name: str) -> Iterator[tuple[Position, Position]]:
    """Yield the first and last cell of each merged range of the .ods sheet `name`."""
    xml = archive.read("content.xml")
    if b"-spanned" not in xml:
        return
    tables = ElementTree.fromstring(xml).iter(f"{_ODF_TABLE}table")
    table = next(table for table in tables if table.get(f"{_ODF_TABLE}name") == name)
    row = 0
    for cells in table.iter(f"{_ODF_TABLE}table-row"):
        column = 0
        for cell in cells:
            height, width = _get_count(cell, "rows-spanned"), _get_count(cell, "columns-spanned")
            if height * width > 1:
                yield (row, column), (row + height - 1, column + width - 1)
            column += _get_count(cell, "columns-repeated")
        row += _get_count(cells, "rows-repeated")
