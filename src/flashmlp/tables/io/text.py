"""Open a text file or standard input, gzipped or not."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from flashmlp.errors import TableError
from flashmlp.tables.option_hints import OptionHint, OptionHintError

BLOCK_CHARACTER_COUNT = 16_000_000
_GZIP_SIGNATURE = b"\x1f\x8b"


@contextmanager
def open_text(path: Path, origin: str, encoding: str) -> Iterator[tuple[TextIO, Any]]:
    """Yield the text stream and the underlying binary file."""
    with ExitStack() as stack:
        raw_file: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        if not hasattr(raw_file, "peek"):
            raw_file = io.BufferedReader(raw_file)
        binary = gzip.GzipFile(fileobj=raw_file) if raw_file.peek(2)[:2] == _GZIP_SIGNATURE else raw_file
        stream = io.TextIOWrapper(binary, "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding)
        stack.callback(stream.detach)  # Standard input stays open.
        try:
            yield stream, raw_file
        except UnicodeError:
            option = OptionHint("encoding in read_options=ReadOptions(encoding=...)", "--encoding")
            message = t"{origin} is not {encoding} text. Pass its {option}, such as cp1252, gbk or utf-16."
            raise OptionHintError(message) from None
        except EOFError, zlib.error, gzip.BadGzipFile:
            raise TableError(f"{origin} is a damaged or incomplete gzip file.") from None
