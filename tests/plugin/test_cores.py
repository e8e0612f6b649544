import pytest

from edgeattn.plugin.cores import count_cores


@pytest.mark.parametrize(
    ("capacities", "siblings", "allowed", "expected"),
    [
        pytest.param([260] * 4 + [850] * 3 + [1024], None, range(8), 4, id="a phone"),
        pytest.param([260] * 4 + [850] * 3 + [1024], None, range(3), 3, id="a phone, kept to little cores"),
        pytest.param(None, ["0,2", "1,3", "0,2", "1,3"], range(4), 2, id="two threads a core"),
        pytest.param(None, None, range(6), 6, id="no sysfs"),
    ],
)
def test_only_performance_cores_count(tmp_path, capacities, siblings, allowed, expected):
    for name, values in (("cpu_capacity", capacities), ("topology/thread_siblings_list", siblings)):
        for cpu, value in enumerate(values or ()):
            (path := tmp_path / f"cpu{cpu}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
    assert count_cores(tmp_path, set(allowed)) == expected
