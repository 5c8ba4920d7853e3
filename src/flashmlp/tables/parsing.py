"""Parse numbers and dates from text.

Strings that differ only in their digits have the same *shape*, in which each digit is 9. A pattern is matched once
for each shape, and the digits are then converted in bulk.
"""

import re
from dataclasses import dataclass, replace
from string.templatelib import Template
from weakref import WeakKeyDictionary

import numpy as np

from flashmlp.array_types import Array
from flashmlp.tables.cells import Column, DatetimeColumn, DictionaryColumn, NumericColumn, factorize
from flashmlp.tables.option_hints import OptionHintError, create_read_option_hint
from flashmlp.tables.table import OPTION_CHOICES, Table

MISSING_MARKERS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "-nan", "nat", "none", "null", "nil", "<na>", "?", "-", "--", "."}
    | {"\N{EN DASH}", "\N{EM DASH}", "\\n", "missing", "unknown"}
    | {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
)
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-"), 0x2019: ord("'")}
_TO_SHAPE = str.maketrans("012345678", "9" * 9)
_CURRENCY_SYMBOLS = "$€£¥₹"
_CURRENCY_WITH_GROUPING = re.compile("[$£¥₹].*,")  # $1,200 is never 1.2, but €1,799 may be 1.799.
_ACCOUNTING_NEGATIVE = re.compile(r"^(?:\(([^-\n]*\d.*)\)|([^-\n]*\d)-)$", re.MULTILINE)  # (5) and 5- are -5.
_NUMBER_TEMPLATE = (
    r"[-+]?(inf|infinity)|true|false|[-+]?([{currency}] ?)?[-+]?"
    r"(([09]9*|9{{1,3}}([{group} ']999)+|99?([{group}]99)+[{group}]999)([{decimal}]9*)?|[{decimal}]9+)"
    r"(e[-+]?9+)?( ?[%{currency}])?"
)
_NUMBER_PATTERNS = {
    "point": re.compile(_NUMBER_TEMPLATE.format(group=",", decimal=".", currency=_CURRENCY_SYMBOLS)),
    "comma": re.compile(_NUMBER_TEMPLATE.format(group=".", decimal=",", currency=_CURRENCY_SYMBOLS)),
}
_TO_FLOAT_SYNTAX = {
    "point": str.maketrans("", "", ", '%" + _CURRENCY_SYMBOLS),
    "comma": str.maketrans(",", ".", ". '%" + _CURRENCY_SYMBOLS),
}

_MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES, 1) for length in (3, 4, 9)}
_TIME = (
    r"(?P<hour>99?):(?P<minute>99)(:(?P<second>99)([.,](?P<fraction>9{1,9}))?)? ?(?P<meridiem>[ap]m)?"
    r" ?(z|utc|gmt)?((?P<sign>[-+])(?P<zone_hour>99):?(?P<zone_minute>99)?)?"
)
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DATE_PATTERNS = [
    rf"{_WEEKDAY}{day}((t|,? ){_TIME})?"
    for day in (
        r"(?P<year>9999)[-/.年](?P<month>99?)[-/.月](?P<day>99?)日?",
        r"(?P<year>9999)[-年](?P<month>99)月?",
        r"(?P<leading>99?)[-/](?P<middle>99?)[-/](?P<year>9999|99)",
        r"(?P<day>99?)\.(?P<month>99?)\.(?P<year>9999|(?<=99\.99\.)99)",
        r"(?P<day>99?)(st|nd|rd|th|\.)?[- ]?(?P<month_name>[a-z]+)\.?,?[- ]?(?P<year>9999|99)",
        r"(?P<month_name>[a-z]+)\.?[- ]((?P<day>99?)(st|nd|rd|th)?,? )?(?P<year>9999)",
    )
] + [_TIME]
# "leading" and "middle" are the day and the month, in an order that the shape does not determine.
_DATE_FIELDS = (
    "year", "month", "day", "leading", "middle", "hour", "minute", "second", "fraction", "zone_hour", "zone_minute",
)  # fmt: skip
_decimal_by_table: WeakKeyDictionary[Table, str | None] = WeakKeyDictionary()  # Each column of a table may need it.


@dataclass(frozen=True)
class ParseResult:
    """A column as numbers, or as seconds since 1970."""

    values: Array  # NaN for a missing or invalid cell.
    invalid_mask: Array | None = None  # None if every cell is valid.
    value_format: str | None = None  # The decimal separator or date order, if the cells determine it.
    ambiguous_row_index: int | None = None  # A row whose value depends on an undetermined format.
    has_leading_zeros: bool = False  # As in the code 007.


def find_missing_rows(column: Column) -> Array:
    """Return a mask of the rows that are blank or hold a marker such as NA."""
    return column.expand_to_rows([text.lower() in MISSING_MARKERS for text in column.unique_strings], bool)


def _compute_shapes(column: Column, for_numbers: bool) -> tuple[list[str], Array, list[str]]:
    """Return the unique strings in lower case, the index of each one's shape, and the shapes."""
    text = "\n".join(["", *column.unique_strings]).translate(_TO_ASCII).lower()
    if for_numbers:
        if ")" in text or "-\n" in text + "\n":
            text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", text)
        # A leading zero stays in the shape: 0,123 has no thousands separator, and 007 is a code.
        shapes = text.replace("\n0", "\n\1").replace("\n-0", "\n-\1").translate(_TO_SHAPE | {1: ord("0")})
    else:
        shapes = text.translate(_TO_SHAPE)
    return text.split("\n")[1:], *factorize(shapes.split("\n")[1:])


def _expand_result(
    column: Column, values: Array, is_ambiguous: Array, value_format: str | None, has_leading_zeros: bool = False
) -> ParseResult:
    """Return the result by row. `values` and `is_ambiguous` have an element for each unique string."""
    codes, strings = column.dictionary_encoding[0], column.unique_strings
    is_invalid = np.isnan(values)
    nan_indices = np.flatnonzero(is_invalid).tolist()
    is_invalid[is_invalid] = [strings[index].lower() not in MISSING_MARKERS for index in nan_indices]
    invalid_mask = is_invalid[codes] if is_invalid.any() else None
    ambiguous_row_index = int(is_ambiguous[codes].argmax()) if is_ambiguous.any() else None
    return ParseResult(values[codes], invalid_mask, value_format, ambiguous_row_index, has_leading_zeros)


def parse_numbers(column: Column, decimal: str | None = None) -> ParseResult:
    """`decimal` resolves cells such as 1,234, unless other cells of `column` do."""
    if isinstance(column, NumericColumn):
        return ParseResult(column.values)
    strings, shape_indices, shapes = _compute_shapes(column, for_numbers=True)
    matches = {
        separator: np.array([bool(pattern.fullmatch(shape)) for shape in shapes], bool)[shape_indices]
        for separator, pattern in _NUMBER_PATTERNS.items()
    }
    # A cell that was never text, such as a workbook's number, is formatted with a point whatever the locale.
    is_text = np.array([isinstance(value, str) for value in column.dictionary_encoding[1]], bool)
    point_majority = int((matches["point"] & is_text).sum() - (matches["comma"] & is_text).sum())
    inferred_decimal = "point" if point_majority > 0 else "comma" if point_majority < 0 else None
    values = np.full(len(strings), np.nan)
    for separator, mask in (inferred_decimal or decimal or "point", is_text), ("point", ~is_text):
        if len(indices := np.flatnonzero(matches[separator] & mask)):
            text = "\n".join([strings[index] for index in indices.tolist()]).translate(_TO_FLOAT_SYNTAX[separator])
            text = text.replace("true", "1").replace("false", "0")
            values[indices] = np.array(re.sub(r"[-+]([-+])", r"\1", text).split("\n"), float)
    values[np.array([shape.endswith("%") for shape in shapes], bool)[shape_indices]] /= 100
    is_ambiguous = np.zeros(len(strings), bool)
    if not inferred_decimal and not decimal:
        # 1.234 is ambiguous only beside three-digit integers such as 987.
        symbols = ",." if "999" in shapes else ","
        has_separator = [
            any(symbol in shape for symbol in symbols) and not _CURRENCY_WITH_GROUPING.search(shape) for shape in shapes
        ]
        is_ambiguous = matches["point"] & np.array(has_separator, bool)[shape_indices] & is_text
    has_leading_zeros = any(re.fullmatch("09+", shape) for shape in shapes)
    return _expand_result(column, values, is_ambiguous, inferred_decimal, has_leading_zeros)


def _extract_date_fields(strings: list[str], shape_indices: Array, shapes: list[str]) -> dict[str, Array]:
    """Return each of _DATE_FIELDS for each string. The month is 0 if the string is not a date."""
    order = np.argsort(shape_indices, kind="stable")
    offsets = np.searchsorted(shape_indices[order], np.arange(len(shapes) + 1))
    fields = {name: np.zeros(len(strings), np.int64) for name in _DATE_FIELDS}
    for shape_index, shape in enumerate(shapes):
        attempts = (re.fullmatch(pattern, shape) for pattern in _DATE_PATTERNS)
        if "99" not in shape or (match := next(filter(None, attempts), None)) is None:
            continue
        indices = order[offsets[shape_index] : offsets[shape_index + 1]]
        encoded = "".join([strings[index] for index in indices.tolist()]).encode("ascii", "replace")
        digits = np.frombuffer(encoded, np.uint8).reshape(len(indices), -1) - ord("0")
        groups = {name: text for name, text in match.groupdict().items() if text}
        fields["year"][indices], fields["day"][indices] = 1970, 1
        fields["month"][indices] = _MONTH_NUMBERS.get(groups.get("month_name", "jan"), 0)
        for name in groups.keys() & fields.keys():
            start, end = match.span(name)
            fields[name][indices] = digits[:, start:end] @ 10 ** np.arange(end - start)[::-1]
        fields["fraction"][indices] *= 10 ** (9 - len(groups.get("fraction", "")))
        if groups.get("year") == "99":
            fields["year"][indices] += np.where(fields["year"][indices] < 69, 2000, 1900)
        if "leading" in groups:
            fields["month"][indices] = 0
        if "meridiem" in groups:
            fields["hour"][indices] = fields["hour"][indices] % 12 + 12 * (groups["meridiem"] == "pm")
        if groups.get("sign") == "-":
            fields["zone_hour"][indices] *= -1
            fields["zone_minute"][indices] *= -1
    return fields


def parse_dates(column: Column, order: str | None = None) -> ParseResult:
    """`order` resolves cells such as 01/02/2024, unless other cells of `column` do."""
    if isinstance(column, DatetimeColumn):
        return ParseResult((column.values.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s"))
    fields = _extract_date_fields(*_compute_shapes(column, for_numbers=False))
    leading, middle = fields["leading"], fields["middle"]
    day_first_majority = int((leading > 12).sum() - (middle > 12).sum())
    inferred_order = "day-first" if day_first_majority > 0 else "month-first" if day_first_majority < 0 else None
    day, month = (middle, leading) if (inferred_order or order) == "month-first" else (leading, middle)
    day, month = np.where(leading > 0, day, fields["day"]), np.where(leading > 0, month, fields["month"])
    months = ((fields["year"] - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    is_valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    is_valid &= (fields["hour"] <= 24) & (fields["minute"] < 60) & (fields["second"] <= 60)
    hours = days.astype(np.int64) * 24 + fields["hour"] - fields["zone_hour"]
    seconds = (hours * 60 + fields["minute"] - fields["zone_minute"]) * 60 + fields["second"]
    values = np.where(is_valid, seconds + fields["fraction"] / 1e9, np.nan)
    is_ambiguous = is_valid & (leading != middle) & (not inferred_order and not order)
    return _expand_result(column, values, is_ambiguous, inferred_order)


def _infer_table_decimal(table: Table) -> str | None:
    """Return the decimal separator that the columns of `table` determine, if they agree."""
    if table in _decimal_by_table:
        return _decimal_by_table[table]
    separators: set[str | None] = set()
    for column in (*table.columns, *table.dropped_columns):
        match column:
            case DictionaryColumn():
                result = parse_numbers(column.take(slice(1000)))
                separators.add(result.value_format if result.invalid_mask is None else None)
            case NumericColumn(values) if table.separator and values.dtype.kind == "f":
                separators.add("point" if (np.modf(values)[0] > 0).any() else None)
    separators.discard(None)
    return _decimal_by_table.setdefault(table, separators.pop() if len(separators) == 1 else None)


def parse_numeric_column(
    table: Table, name: str, training_decimal: str | None, use_table_decimal: bool = True
) -> ParseResult:
    """Take the decimal separator from the first that has one: the column, the options, the table, or training."""
    column, option = table[name], table.options.decimal
    result = parse_numbers(column, option)
    if result.value_format or option or not isinstance(column, DictionaryColumn):
        return result
    if not any("," in text or "." in text for text in column.unique_strings):
        return result
    default_decimal = "point" if table.separator == "," else None
    decimal = (_infer_table_decimal(table) if use_table_decimal else None) or training_decimal or default_decimal
    if decimal is None:
        return result
    return replace(parse_numbers(column, decimal), value_format=decimal)


def is_mostly_parsed(column: Column, result: ParseResult) -> bool:
    """Whether the invalid cells are few enough to be errors in a column of numbers or dates, and not levels."""
    if result.invalid_mask is None:
        return True
    valid_mask = ~np.isnan(result.values)
    invalid_count, valid_count = int(result.invalid_mask.sum()), int(valid_mask.sum())
    if invalid_count >= valid_count:
        return False
    # An ordinal scale such as 0, 1, 2, 3+ is a category, and has few unique numbers.
    unique_valid_count = len(np.unique(result.values[valid_mask]))
    unique_invalid_count = len(np.unique(column.dictionary_encoding[0][result.invalid_mask]))
    return (
        invalid_count == 1
        or (unique_valid_count > 10 and invalid_count <= valid_count / 20)
        or (unique_valid_count > 20 and unique_invalid_count <= 3)
    )


def require_parsed_values(result: ParseResult, table: Table, name: str, kind: str, hint: Template | str = "") -> Array:
    """Return the values, or raise TableError if a cell is ambiguous or is not a `kind`, such as "number"."""
    if result.invalid_mask is not None:
        cell, invalid_count = table.describe_cell(name, int(result.invalid_mask.argmax())), result.invalid_mask.sum()
        count_note = f" (one of {invalid_count:,} such cells)" if invalid_count > 1 else ""
        raise OptionHintError(t"{cell}, which is not a {kind}{count_note}. Correct it or leave it blank{hint}.")
    if result.ambiguous_row_index is not None:
        cell, option = table.describe_cell(name, result.ambiguous_row_index), "dates" if kind == "date" else "decimal"
        first, second = (create_read_option_hint(option, choice) for choice in OPTION_CHOICES[option][1:])
        raise OptionHintError(t"{cell}, which can be read in two ways. Pass {first} or {second}.")
    return result.values
