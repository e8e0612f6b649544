"""The number of threads: a phone's kinds of cores, affinity, a container's quota, and asking for too many."""

import math
import os

import onnxruntime
import pytest

import edgeattn
import exports
from edgeattn.plugin import cores
from edgeattn.plugin.cgroups import cpu_quota
from edgeattn.plugin.choice import choose
from edgeattn.plugin.cores import count_cores
from forking import in_child

PIXEL_6 = [160] * 4 + [498] * 2 + [1024] * 2


def write(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")
    return folder


def per_cpu(name, values):
    return {f"cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


@pytest.mark.parametrize(
    ("capacities", "allowed", "expected"),
    [
        pytest.param(PIXEL_6, range(8), 4, id="Pixel 6"),
        pytest.param(PIXEL_6, range(6), 2, id="Pixel 6, kept from its big cores"),
        pytest.param(PIXEL_6, range(4, 8), 4, id="Pixel 6, kept from its little cores"),
        pytest.param(PIXEL_6, range(3), 3, id="Pixel 6, kept to little cores"),
        pytest.param([260] * 4 + [850] * 3 + [1024], range(8), 4, id="4+3+1"),
        pytest.param([182] * 4 + [725] * 4 + [1024], range(9), 5, id="4+4+1"),
        pytest.param([379, 379, 923, 923, 923, 867, 867, 1024], range(8), 6, id="2+3+2+1"),
        pytest.param([260] * 4 + [460] * 2 + [1024] * 2, range(8), 4, id="weak middle cores"),
        pytest.param([330] * 4 + [440] * 4 + [1024] * 2, range(10), 2, id="little cores at two clocks"),
        pytest.param([765] * 6 + [1024] * 2, range(8), 8, id="no little cores"),
        pytest.param([], range(6), 6, id="no sysfs"),
    ],
)
def test_little_cores_do_not_count_and_middle_ones_do(tmp_path, capacities, allowed, expected):
    assert count_cores(write(tmp_path, per_cpu("cpu_capacity", capacities)), set(allowed)) == expected


@pytest.mark.parametrize(
    ("megahertz", "expected"),
    [
        pytest.param([1803] * 4 + [2253] * 2 + [2802] * 2, 4, id="4+2+2"),
        pytest.param([1800] * 6 + [2000] * 2, 2, id="6+2"),
        pytest.param([3532] * 6 + [4320] * 2, 8, id="no little cores"),
        pytest.param([4700] * 2 + [3500] * 8, 10, id="a hybrid laptop"),
        pytest.param([1800] * 4, 4, id="all alike"),
    ],
)
def test_clocks_tell_little_cores_where_there_are_no_capacities(tmp_path, megahertz, expected):
    write(tmp_path, per_cpu("cpufreq/cpuinfo_max_freq", [1000 * each for each in megahertz]))
    assert count_cores(tmp_path, range(len(megahertz))) == expected


def test_two_threads_of_a_core_count_once(tmp_path):
    write(tmp_path, per_cpu("topology/thread_siblings_list", ["0,2", "1,3", "0,2", "1,3"]))
    assert count_cores(tmp_path, range(4)) == 2


def version_1(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100000}


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


@pytest.mark.parametrize(
    ("own", "root", "system", "files", "expected"),
    [
        pytest.param("0::/", "/", V2, {"cpu.max": "200000 100000"}, 2, id="2, in a namespace"),
        pytest.param("0::/", "/", V2, {"cpu.max": "max 100000"}, math.inf, id="2, no limit"),
        pytest.param("0::/a/b", "/", V2, {"a/b/cpu.max": "25000 50000"}, 0.5, id="2, a fraction"),
        pytest.param(
            "0::/a/b/c",
            "/",
            V2,
            {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000", "z/cpu.max": "1000 100000"},
            1.5,
            id="2, an outer group is tighter",
        ),
        pytest.param("4:cpu,cpuacct:/docker/x", "/docker/x", V1, version_1(".", 300000), 3, id="1, docker"),
        pytest.param(
            "5:cpuset:/z\n4:cpu,cpuacct:/docker/x/y\n0::/z",
            "/docker/x",
            V1,
            version_1(".", -1) | version_1("y", 250000) | version_1("z", 1000),
            2.5,
            id="1, nested",
        ),
        pytest.param("4:cpu:/", "/", "cgroup cgroup rw,cpuset", version_1(".", 1000), math.inf, id="cpuset"),
        pytest.param("0::/", "/", V2, {"cpu.max": "1 0"}, math.inf, id="nonsense"),
        pytest.param("", "/", "", {}, math.inf, id="no cgroups"),
    ],
)
def test_the_tightest_group_around_the_process_sets_its_quota(tmp_path, own, root, system, files, expected):
    point = str(write(tmp_path / "c groups", files)).replace(" ", r"\040")
    mounts = f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n37 22 0:33 {root} {point} rw shared:9 - {system}"
    assert cpu_quota(write(tmp_path / "self", {"cgroup": own, "mountinfo": mounts})) == expected


@pytest.fixture
def host_of_32(monkeypatch):
    """Gives a function that sets the quota."""
    monkeypatch.delenv("EDGEATTN_MAX_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(32)))
    monkeypatch.setattr(cores, "_fast_cores", len)
    cores._quota.cache_clear()
    yield lambda quota: monkeypatch.setattr(cores, "cpu_quota", lambda process: quota)
    cores._quota.cache_clear()


@pytest.mark.parametrize(("quota", "expected"), [(2, 2), (0.1, 1), (1.2, 1), (2.5, 3), (math.inf, 32)])
def test_threads_follow_the_quota_whether_asked_for_or_not(host_of_32, quota, expected):
    host_of_32(quota)
    assert [choose("cpu", each, []).target.threads for each in (None, 64, 1)] == [expected, expected, 1]


@pytest.mark.parametrize("asked", [{}, {"threads": 32}])
def test_onnxruntime_starts_no_more_threads_than_the_quota_runs(host_of_32, asked):
    host_of_32(2)
    session = edgeattn.InferenceSession(exports.path("optimum-gpt2"), backend="cpu", **asked)
    assert session.get_session_options().intra_op_num_threads == 2


def test_idle_threads_soon_sleep_unless_the_user_says_otherwise():
    key, own = "session.intra_op.spin_duration_us", onnxruntime.SessionOptions()
    own.add_session_config_entry(key, "5000")
    sessions = [
        edgeattn.InferenceSession(exports.path("optimum-gpt2"), options, backend="cpu")
        for options in (None, onnxruntime.SessionOptions(), own)
    ]
    spins = [each.get_session_options().get_session_config_entry(key) for each in sessions]
    assert spins == ["200", "200", "5000"]


def test_threads_follow_a_change_of_affinity(monkeypatch):
    monkeypatch.delenv("EDGEATTN_MAX_THREADS")
    choose("cpu", None, [])

    def pinned():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        return [choose("cpu", each, []).target.threads for each in (None, 32)]

    assert in_child(pinned) == [1, 1]


@pytest.mark.parametrize("given", ["0", "many", "1.5", "1000"])
def test_a_bad_limit_is_refused_by_name(given, monkeypatch):
    monkeypatch.setenv("EDGEATTN_MAX_THREADS", given)
    with pytest.raises(edgeattn.Error, match="EDGEATTN_MAX_THREADS"):
        choose("cpu", None, [])
