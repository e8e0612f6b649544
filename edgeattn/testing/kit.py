"""Pick cases, and run them on a backend."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias

from edgeattn.errors import BadInput
from edgeattn.op import checks
from edgeattn.plugin.choice import choose
from edgeattn.testing import suites  # noqa: F401  importing them states their cases
from edgeattn.testing.case import STATED, Case, Declined, Skipped
from edgeattn.testing.compare import Failure

Outcome: TypeAlias = Literal["passed", "failed", "declined", "skipped"]


@dataclass(frozen=True)
class Result:
    case: Case
    outcome: Outcome
    reason: str | None = None


def cases(*patterns: str, kv: str | None = None, quick: bool = False) -> list[Case]:
    """Every case, or those whose name holds one of `patterns`, in which `*` stands for anything."""
    kv = None if kv is None else checks.kv_type(kv)
    chosen = [case for case in STATED if kv in (None, case.kv) and (case.quick or not quick)]
    matches: set[str] = set()
    for pattern in patterns or ("",):
        found = {case.name for case in chosen if fnmatchcase(case.name, f"*{pattern.strip().lower()}*")}
        if not found:
            where = " in the quick sample" if quick else ""
            features = ", ".join(dict.fromkeys(case.feature for case in chosen))
            raise BadInput(f"no case{where} matches {pattern!r}: the features are {features}")
        matches |= found
    return [case for case in chosen if case.name in matches]


def check(
    backend: str, chosen: Iterable[Case] | None = None, *, seed: int = 0, threads: int | None = None
) -> Iterator[Result]:
    """Run the chosen cases, or all, one for each result that is taken."""
    name, seed = choose(backend, threads, []).name, checks.count("seed", seed, least=0, most=2**63)
    return (_result(case, name, seed, threads) for case in (STATED if chosen is None else chosen))


def _result(case: Case, backend: str, seed: int, threads: int | None) -> Result:
    try:
        case.run(backend, seed=seed, threads=threads)
    except Declined as reason:
        return Result(case, "declined", str(reason))
    except Skipped as reason:
        return Result(case, "skipped", str(reason))
    except Failure as failure:
        return Result(case, "failed", str(failure))
    except Exception as error:
        return Result(case, "failed", f"{type(error).__name__}: {error} (seed {seed})")
    return Result(case, "passed")
