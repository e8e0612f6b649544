"""The kit on the backends that need no driver, as a plugin's own suite would run it."""

import pytest

import support
from edgeattn import testing
from edgeattn_cpu import library

BEST, *OTHER_SETS = library.instruction_sets()
SLOW = pytest.mark.slow
# Until a page ages, int4 differs from int8 only in its rotation.
FOR_INT4 = ("ageing", "sizes", "options-together")
ONLY_ATTENTION = ["no native function", "compiles no programs"]


def is_in_the_large_grid(case):
    return "/vllm-" in case.name and not case.quick


def assert_conforms(backend, chosen, may_decline=(), may_skip=()):
    excuses = {"declined": may_decline, "skipped": may_skip}
    results = list(testing.check(support.need_backend(backend), chosen))
    unexpected = [
        f"{each.outcome} {each.case}: {each.reason}"
        for each in results
        if each.outcome != "passed"
        and not any(words in each.reason for words in excuses.get(each.outcome, ()))
    ]
    assert not unexpected, "\n".join(unexpected)


def sample(size):
    if size == "quick":
        return [case for case in testing.cases(quick=True) if case.kv != "int4" or case.feature in FOR_INT4]
    return [case for case in testing.cases() if is_in_the_large_grid(case) == (size == "large-grid")]


@pytest.mark.parametrize(
    ("isa", "size"),
    [
        (BEST, "all-but-the-large-grid"),
        *(pytest.param(isa, "quick", marks=pytest.mark.native) for isa in (BEST, *OTHER_SETS)),
        *(pytest.param(isa, "all-but-the-large-grid", marks=SLOW) for isa in OTHER_SETS),
        *(pytest.param(isa, "large-grid", marks=SLOW) for isa in (BEST, *OTHER_SETS)),
    ],
)
def test_the_cpu_conforms(isa, size, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CPU_ISA", isa)
    assert_conforms("cpu", sample(size))


SIZES = ["quick", *(pytest.param(size, marks=SLOW) for size in ("all-but-the-large-grid", "large-grid"))]


@pytest.mark.parametrize("size", SIZES)
def test_the_reference_conforms(size):
    assert_conforms("reference", sample(size), may_skip=ONLY_ATTENTION)


@pytest.mark.parametrize("size", SIZES)
def test_the_example_conforms_but_declines_sinks(size):
    assert_conforms("example", sample(size), may_decline=["no sinks"], may_skip=ONLY_ATTENTION)
