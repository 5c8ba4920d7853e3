"""Recognize columns that identify rows."""

import re

import numpy as np

from flashmlp.array_types import Array
from flashmlp.tables.table import normalize_name

IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z](Id|ID)$|编号$")
_ROW_NUMBER_NAME = re.compile(
    r"unnamed:\d+|#|no\.?|nr|idx|index|instant|序号|(row|record|serial|line)(no|num|number|names)?"
)


def is_numeric_identifier(name: str, values: Array) -> bool:
    """Both `name` and `values` must indicate it, since an evenly spaced input has the values of a row number."""
    has_row_number_name = _ROW_NUMBER_NAME.fullmatch(normalize_name(name))
    if len(values) < 5 or not (has_row_number_name or IDENTIFIER_NAME.search(name)):
        return False
    if (values != np.rint(values)).any():
        return False
    is_sequential = np.ptp(values) < 2 * len(values) or (np.diff(values) > 0).all()
    return bool(len(np.unique(values)) >= 0.98 * len(values) and (is_sequential or not has_row_number_name))
