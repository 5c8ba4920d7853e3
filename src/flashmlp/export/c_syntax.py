"""Format numbers and arbitrary text as C literals, comments and identifiers."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from flashmlp.array_types import Array
from flashmlp.export.model import FLOAT64, encode_utf8

_MAX_STRING_LITERAL_LENGTH = 4000  # C99 guarantees 4,095 characters.
_VALUES_PER_LINE = 8


def get_c_type(dtype: np.dtype[Any]) -> str:
    return "double" if dtype == FLOAT64 else "float"


def format_number(value: float, dtype: np.dtype[Any] = FLOAT64) -> str:
    with np.errstate(over="ignore"):
        rounded = dtype.type(value)
    if not math.isfinite(rounded):
        return "NAN" if math.isnan(rounded) else "INFINITY" if rounded > 0 else "(-INFINITY)"
    text = str(rounded) + "f" * (dtype != FLOAT64)
    return f"({text})" if text[0] == "-" else text


def format_initializer(values: Array) -> str:
    """Format finite floats in one call, since there may be millions."""
    item = "%r," if values.dtype == FLOAT64 else "%#.9gf,"
    line_count, remainder = divmod(values.size, _VALUES_PER_LINE)
    return ("{" + (item * _VALUES_PER_LINE + "\n") * line_count + item * remainder + "}") % tuple(
        values.ravel().tolist()
    )


def format_array_definition(declaration: str, elements: Iterable[str]) -> str:
    return f"{declaration}[] = {{\n" + "".join(f"    {element},\n" for element in elements) + "};\n"


def format_string(text: str) -> str:
    """Return a UTF-8 literal. A question mark is escaped, because it could start a trigraph."""
    if len(encoded := encode_utf8(text)) > _MAX_STRING_LITERAL_LENGTH:
        return "(const char[]){" + "".join(f"'\\{byte:o}'," for byte in encoded) + "0}"
    return '"' + re.sub(rb'[^ -~]|["?\\]', lambda match: b"\\%03o" % match[0][0], encoded).decode() + '"'


def format_comment(text: str) -> str:
    return "/* " + "".join(char if char.isprintable() and char not in "*?\\" else "_" for char in text[:200]) + " */"


def format_identifier(text: str) -> str:
    """Return `text` in snake case, without accents, and with other non-ASCII letters as code points."""
    unaccented = (char for char in unicodedata.normalize("NFKD", text).lower() if not unicodedata.combining(char))
    escaped = "".join(f"u{ord(char):x}" if char.isalnum() and not char.isascii() else char for char in unaccented)
    return "_".join(re.findall("[a-z0-9]+", escaped))
