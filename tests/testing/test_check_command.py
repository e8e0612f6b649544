import json
import subprocess
import sys
from unittest import SkipTest

import pytest

from commands import assert_mistake, edgeattn_here
from edgeattn import testing
from edgeattn.plugin import Availability, DeviceInfo
from edgeattn.plugin.simple import HostPool
from planted import planted


class Zeros(HostPool):
    def attend(self, *arguments):
        return 0 * super().attend(*arguments)


def test_the_table_has_a_row_for_each_feature_and_a_column_for_each_cache_type():
    with planted(supports=["softcap"]):
        result = edgeattn_here("check", "planted", "--quick", "-k", "softcap/", "-k", "SINKS/dense")
    assert (result.returncode, result.stderr) == (0, "")
    assert [" ".join(line.split()) for line in result.stdout.splitlines()] == [
        "feature int8 int4 float16 float32",
        "sinks 2 declined 2 declined 2 declined 2 declined",
        "softcap 3 passed 3 passed 3 passed 3 passed",
        "",
        "8 declined: backend planted declines this attention: it has no sinks",
        "",
        "planted (host), quick sample: 12 passed, 8 declined",
    ]


def test_a_failure_exits_1_in_text_and_in_json():
    arguments = ("check", "planted", "-k", "iree_batches", "--kv", "int8", "--seed", 5)
    with planted(Zeros):
        text, as_json = edgeattn_here(*arguments), edgeattn_here(*arguments, "--json")
    assert text.returncode == as_json.returncode == 1
    report = json.loads(as_json.stdout)
    assert (report["failed"], report["passed"], report["seed"]) == (2, 0, 5)
    for case in report["cases"]:
        assert f"FAILED {case['name']}: {case['reason']}" in text.stdout


def test_only_a_software_driver_gets_the_quick_sample_unasked():
    def listed(*arguments):
        return edgeattn_here("check", *arguments, "--list").stdout.split()

    everything, quick = ([case.name for case in testing.cases(quick=each)] for each in (False, True))
    assert len(set(everything)) == len(everything) > len(quick)
    assert listed("cpu") == everything
    with planted(probe=lambda: Availability((DeviceInfo("slow", software=True),))):
        assert (listed("planted"), listed("planted", "--full")) == (quick, everything)
        assert "--full" in edgeattn_here("check", "planted", "--list").stderr


def test_the_quick_sample_has_every_feature_in_every_cache_type():
    everything, quick = ({(c.feature, c.kv) for c in testing.cases(quick=each)} for each in (False, True))
    assert quick == everything


def test_mistakes_are_one_line():
    assert_mistake(edgeattn_here("check", "cpuu"), "cpuu", "cpu")
    assert_mistake(edgeattn_here("check", "cpu", "-k", "flux"), "flux", "window")
    assert_mistake(edgeattn_here("check", "cpu", "--seed", -1), "seed", "-1")
    assert_mistake(edgeattn_here("check", "cpu", "--threads", 0), "threads")


def test_a_declined_case_is_a_skip_to_pytest_and_unittest():
    with planted(supports=[]), pytest.raises(SkipTest, match="no sinks"):
        testing.cases("sinks/")[0].run("planted")


def test_it_runs_without_pytest_or_ml_dtypes_and_says_what_it_skipped():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['pytest', 'hypothesis', 'ml_dtypes', 'onnx']));"
        "from edgeattn.cli import main; main('check cpu --quick --kv int8 -k types/ -k fp8/ --json'.split())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, timeout=120)
    cases = json.loads(result.stdout)["cases"]
    assert [case["name"] for case in cases if case["outcome"] == "passed"] == [
        "types/in_and_out-float16/int8"
    ]
    assert {(case["outcome"], "ml_dtypes" in case["reason"]) for case in cases[1:]} == {("skipped", True)}
