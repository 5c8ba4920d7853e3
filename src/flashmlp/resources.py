"""CPU and memory limits of this process, including those of its cgroup's ancestors (v1 and v2)."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

FILESYSTEM_ROOT = Path("/")


def get_cpu_limit() -> int:
    """The number of CPUs in the affinity mask, or the smallest cgroup quota (rounded up) if that is lower."""
    limits = [os.process_cpu_count() or 1]
    for directory in _find_cgroup_directories("cpu"):
        # An absent quota is "max" in v2 and -1 in v1.
        match _read_text(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split():
            case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
                limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def get_available_memory() -> int:
    """The bytes that this process can allocate before the host or any enclosing cgroup runs out."""
    import psutil

    available_bytes = int(psutil.virtual_memory().available)
    for directory in _find_cgroup_directories("memory"):
        statistics = dict(re.findall(r"(\w+) (\d+)", _read_text(directory, "memory.stat")))
        limits = _read_integers(directory, "memory.max", "memory.high", "memory.limit_in_bytes")
        if "hierarchical_memory_limit" in statistics:  # v1 also reports ancestors that a container cannot see.
            limits.append(int(statistics["hierarchical_memory_limit"]))
        if limits:
            usage = sum(_read_integers(directory, "memory.current", "memory.usage_in_bytes"))
            # The page cache counts as usage but is reclaimable. In v1, only the total_ keys include descendants.
            page_cache = sum(
                int(statistics.get(f"total_{key}", statistics.get(key, 0))) for key in ("active_file", "inactive_file")
            )
            available_bytes = min(available_bytes, min(limits) - max(0, usage - page_cache))
    return max(0, available_bytes)


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """This process's cgroup and its visible ancestors, in each hierarchy that may have `controller`."""
    process_directory = FILESYSTEM_ROOT / "proc/self"
    cgroup_paths = {
        name: PurePosixPath(path)
        for names, path in re.findall(r"^\d+:([^:]*):(.*)$", _read_text(process_directory, "cgroup"), re.MULTILINE)
        for name in names.split(",")
    }
    mount_pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    mounts = re.findall(mount_pattern, _read_text(process_directory, "mountinfo"), re.MULTILINE)
    for mount_root, mount_point, filesystem_type, options in mounts:
        if filesystem_type == "cgroup" and controller not in options.split(","):
            continue
        path = cgroup_paths.get(controller if filesystem_type == "cgroup" else "", PurePosixPath())
        mount_root = _unescape_path(mount_root)
        # A container may mount a subtree that does not contain `path`. Then only the mount's own limits are known.
        is_visible = path.is_relative_to(mount_root) and ".." not in path.parts
        relative_path = path.relative_to(mount_root) if is_visible else PurePosixPath()
        for ancestor in relative_path, *relative_path.parents:
            yield FILESYSTEM_ROOT / _unescape_path(mount_point).lstrip("/") / ancestor


def _unescape_path(path: str) -> str:
    """mountinfo writes whitespace and backslashes as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read_text(directory: Path, *file_names: str) -> str:
    """The contents of those files that are readable, joined by newlines."""
    contents = []
    for file_name in file_names:
        with suppress(OSError):
            contents.append((directory / file_name).read_text("utf-8", "surrogateescape"))
    return "\n".join(contents)


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    return [int(token) for token in _read_text(directory, *file_names).split() if token.isdecimal()]
