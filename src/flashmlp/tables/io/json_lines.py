"""Read JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from flashmlp.errors import TableError
from flashmlp.tables.io.frames import convert_records
from flashmlp.tables.io.text import BLOCK_CHARACTER_COUNT
from flashmlp.tables.table import Table


def is_json_lines(path: Path, binary_stream: Any) -> bool:
    """Test the suffix and then the first bytes, without consuming them."""
    has_json_suffix = re.search(r"\.(jsonl?|ndjson)(\.gz)?$", path.name, re.IGNORECASE)
    return bool(has_json_suffix or re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', binary_stream.peek(64)))


def read_json_lines(stream: TextIO, origin: str) -> Iterator[Table]:
    names: tuple[str, ...] = ()
    line_number = 0
    while lines := stream.readlines(BLOCK_CHARACTER_COUNT):
        records = []
        for line in lines:
            line_number += 1
            try:
                records += [{**json.loads(line)}] if line.strip() else []
            except ValueError, TypeError, RecursionError:
                cause = f"Line {line_number} of {origin} is not one complete JSON object"
                raise TableError(f"{cause}. Write one object a line, with no array around them.") from None
        if records:
            table = convert_records(records, names)
            names = tuple(dict.fromkeys([*names, *(key for record in records for key in record)]))
            yield table
