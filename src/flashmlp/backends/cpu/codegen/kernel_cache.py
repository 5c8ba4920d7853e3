"""Object code on disk, shared between processes without locks. Any failure is a cache miss."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from flashmlp.files import replace_atomically

MAX_CACHE_BYTES = 64 << 20
WRITES_PER_EVICTION = 32  # Scanning a full cache takes as long as compiling a kernel.
_CHECKSUM_BYTES = 32
_SUFFIX = ".kernel"
_CACHE_ERRORS = (OSError, RuntimeError)  # platformdirs raises RuntimeError if there is no home directory.
_write_count = 0


def read_object(name: str) -> bytes | None:
    with suppress(*_CACHE_ERRORS):
        path = _get_path(name)
        content = path.read_bytes()
        checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum == _compute_checksum(name, code):
            with suppress(OSError):  # A read-only cache still gives hits.
                os.utime(path)  # Eviction sorts by mtime, since many file systems do not update atime.
            return code
    return None


def write_object(name: str, code: bytes) -> None:
    global _write_count
    with suppress(*_CACHE_ERRORS):
        path = _get_path(name)
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        if _write_count % WRITES_PER_EVICTION == 0:
            _evict_least_recently_used(path.parent)
        _write_count += 1
        with replace_atomically(path, is_durable=False) as temporary_path:
            temporary_path.write_bytes(_compute_checksum(name, code) + code)


def _get_path(name: str) -> Path:
    return user_cache_path("flashmlp") / f"{name}{_SUFFIX}"


def _compute_checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _evict_least_recently_used(directory: Path) -> None:
    """Delete entries down to MAX_CACHE_BYTES. Another process may delete any of them first, or have one open."""
    entries = []
    for path in directory.glob(f"*{_SUFFIX}"):
        with suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            with suppress(OSError):
                path.unlink()
