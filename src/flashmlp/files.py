"""Atomic file replacement, so that a crash or a full disk leaves the previous file intact."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def replace_atomically(path: PathLike, *, is_durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, and rename it to `path` if the block succeeds."""
    if Path(path).exists() and not Path(path).is_file():
        yield Path(path)  # A device or a pipe must be written to, not replaced.
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The directory {Path(path).parent} does not exist.")
    check_unlocked(path)
    temporary_path = make_temporary_path(target)
    try:
        if target.exists():
            temporary_path.touch(0o600)  # The target's permissions may be stricter than the umask.
        yield temporary_path
        if is_durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        with _translate_sharing_violation(path):
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def make_temporary_path(target: Path) -> Path:
    return target.with_name(f".{secrets.token_hex(6)}.part{target.suffix}")


def check_unlocked(path: PathLike) -> None:
    """Raise PermissionError if Windows denies writes to the file at `path`, as it does while Excel has it open."""
    if sys.platform == "win32" and Path(path).is_file():
        with _translate_sharing_violation(path):
            Path(path).open("r+b").close()


@contextmanager
def _translate_sharing_violation(path: PathLike) -> Iterator[None]:
    """Windows reports a file that is open elsewhere as "access denied"."""
    try:
        yield
    except PermissionError as error:
        if sys.platform != "win32" or not Path(path).is_file():
            raise
        if not os.access(path, os.W_OK):
            raise PermissionError(f"Can't write {path}: it is read-only.") from error
        raise PermissionError(
            f"Can't write {path}: it is open in another program, such as Excel, or access is denied. "
            "Close it, or choose another path."
        ) from error


def write_bytes(path: PathLike, content: bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
