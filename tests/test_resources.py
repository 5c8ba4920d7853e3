"""CPU and memory limits, read from fake /proc and /sys trees."""

from types import SimpleNamespace

import pytest

from flashmlp import resources
from flashmlp.backends import thread_count
from flashmlp.tables.io.database import open_database
from flashmlp.tabular.memory import resolve_memory_budget

HOST_CPU_COUNT, HOST_MEMORY = 64, 1_000_000
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "29 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = """22 1 8:1 / / rw - ext4 /dev/sda1 rw
30 23 0:27 {root} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
31 23 0:28 {root} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
32 23 0:29 {root} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
33 23 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw
"""
V1_MEMBERSHIP = "5:cpuset:/\n4:memory:{path}\n3:cpu,cpuacct:{path}\n0::/\n"


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "FILESYSTEM_ROOT", tmp_path)
    monkeypatch.setattr("os.process_cpu_count", lambda: HOST_CPU_COUNT)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=HOST_MEMORY))

    def write_files(membership, mounts, cgroup_files):
        files = {f"sys/fs/cgroup/{name}": content for name, content in cgroup_files.items()}
        for name, content in (files | {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n", "utf-8")

    return write_files


def get_limits():
    return resources.get_cpu_limit(), resources.get_available_memory()


@pytest.mark.usefixtures("write_cgroups")
def test_host_limits_apply_without_cgroups():
    assert get_limits() == (HOST_CPU_COUNT, HOST_MEMORY)


@pytest.mark.parametrize("limited_path", [".", "a", "a/b", "a/b/c"])
def test_v2_limits_apply_at_any_depth(write_cgroups, limited_path):
    files = {
        "a/b/c/cpu.max": "max 100000",
        "a/b/c/memory.max": "max",
        "a/sibling/cpu.max": "100000 100000",
        "a/sibling/memory.max": 1,
        f"{limited_path}/cpu.max": "250000 100000",
        f"{limited_path}/memory.max": 9000,
        f"{limited_path}/memory.current": 5000,
        f"{limited_path}/memory.stat": "anon 1500\nfile 3500\nshmem 500\nactive_file 1000\ninactive_file 2000",
    }
    write_cgroups("0::/a/b/c", V2_MOUNT, files)
    assert get_limits() == (3, 7000)


@pytest.mark.parametrize("limited_path", [".", "a", "a/b"])
def test_v1_limits_apply_at_any_depth(write_cgroups, limited_path):
    files = {
        "cpu,cpuacct/a/b/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/a/b/cpu.cfs_period_us": 100000,
        "memory/a/b/memory.limit_in_bytes": V1_UNLIMITED,
        f"cpu,cpuacct/{limited_path}/cpu.cfs_quota_us": 200000,
        f"cpu,cpuacct/{limited_path}/cpu.cfs_period_us": 50000,
        f"memory/{limited_path}/memory.limit_in_bytes": 9000,
        f"memory/{limited_path}/memory.usage_in_bytes": 5000,
        f"memory/{limited_path}/memory.stat": "inactive_file 1\ntotal_active_file 1000\ntotal_inactive_file 2000",
    }
    write_cgroups(V1_MEMBERSHIP.format(path="/a/b"), V1_MOUNTS.format(root="/"), files)
    assert get_limits() == (4, 7000)


def test_v1_container_mounts_a_subtree_with_an_escaped_name(write_cgroups):
    files = {
        "cpu,cpuacct/job/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/memory.usage_in_bytes": 1000,
        "memory/memory.stat": "hierarchical_memory_limit 4000",
    }
    write_cgroups(V1_MEMBERSHIP.format(path=r"/pod\x2d1/job"), V1_MOUNTS.format(root=r"/pod\134x2d1"), files)
    assert get_limits() == (1, 3000)


def test_cgroup_outside_the_namespace_uses_the_mount_point(write_cgroups):
    write_cgroups("0::/../other", V2_MOUNT, {"cpu.max": "200000 100000", "../other/cpu.max": "100000 100000"})
    assert resources.get_cpu_limit() == 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a/b/memory.max": 5000, "a/memory.max": 9000, "a/memory.current": 8000}, 1000),
        ({"a/memory.max": 9000, "a/memory.high": 6000}, 6000),
        ({"a/memory.high": 6000, "a/memory.current": 7000}, 0),
        ({"a/memory.max": 2 * HOST_MEMORY}, HOST_MEMORY),
    ],
)
def test_available_memory_is_the_minimum_over_all_limits(write_cgroups, files, expected):
    write_cgroups("0::/a/b", V2_MOUNT, files)
    assert resources.get_available_memory() == expected


@pytest.mark.parametrize("content", ["", "max", "max 100000", "1 0", "1 2 3", "12800000 100000"])
def test_absent_malformed_or_large_quota_leaves_the_affinity_count(write_cgroups, content):
    write_cgroups("0::/", V2_MOUNT, {"cpu.max": content})
    assert resources.get_cpu_limit() == HOST_CPU_COUNT


def test_defaults_follow_a_parent_cgroup(write_cgroups, monkeypatch):
    write_cgroups("0::/a/b", V2_MOUNT, {"a/cpu.max": "300000 100000", "a/memory.max": 10_000})
    monkeypatch.setattr(thread_count, "_get_cached_cpu_limit", resources.get_cpu_limit)
    assert (thread_count.get_thread_count(-1), resolve_memory_budget(None)) == (3, 6000)
    with open_database("") as (connection, _):
        assert connection.sql("SELECT current_setting('threads')").fetchall() == [(3,)]
