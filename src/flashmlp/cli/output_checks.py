"""Check, before a command starts its work, that its output is writable and is not one of its inputs."""

import os
import stat
import sys
from pathlib import Path
from typing import TextIO

from flashmlp.errors import FlashMLPError
from flashmlp.files import check_unlocked, make_temporary_path


def check_output_path(output_path: str, *input_paths: str, allows_stdout: bool = False) -> None:
    """The path "-" is standard output, or standard input among `input_paths`."""
    from flashmlp.tables import list_table_files

    if output_path == "-" and not allows_stdout:
        raise FlashMLPError("This command writes a file, not standard output. Name one with -o.")
    if output_stat := _stat_regular_file(output_path, sys.stdout):
        for file in (file for input_path in input_paths for file in list_table_files(input_path)):
            if (input_stat := _stat_regular_file(str(file), sys.stdin)) and os.path.samestat(input_stat, output_stat):
                raise FlashMLPError(f"The output would overwrite the input {file}. Choose another with -o.")
    if output_path != "-":
        _check_writable(output_path)


def _stat_regular_file(path: str, standard_stream: TextIO) -> os.stat_result | None:
    try:
        file_stat = os.fstat(standard_stream.fileno()) if path == "-" else Path(path).stat()
    except OSError:
        return None
    return file_stat if stat.S_ISREG(file_stat.st_mode) else None


def _check_writable(output_path: str) -> None:
    path = Path(output_path)
    if path.is_dir() or output_path.endswith(("/", os.sep)):
        raise FlashMLPError(f"Can't write {output_path or '.'}: it is a directory. Name a file with -o.")
    if path.exists() and not os.access(path, os.W_OK):
        raise FlashMLPError(f"Can't write {output_path}: it is read-only. Choose another with -o.")
    check_unlocked(output_path)
    if path.is_file() or not path.exists():
        try:
            # Not TemporaryFile: on Windows it treats some errors as a name collision, and retries 2**31 times.
            probe_path = make_temporary_path(path.resolve())
            probe_path.touch(exist_ok=False)
            probe_path.unlink()
        except OSError as error:
            cause = error.strerror if path.parent.exists() else f"the directory {path.parent} does not exist"
            raise FlashMLPError(f"Can't write {output_path}: {cause}. Choose another with -o.") from None
