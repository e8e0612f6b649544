"""Call a function in a new process, so that a driver which crashes or hangs takes only that one with it."""

import json
import pkgutil
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from edgeattn.errors import Error, Unsupported
from edgeattn.plugin.disk_cache import NotNow

TIMEOUT_SECONDS = 300

_MARK = "edgeattn answers: "  # drivers print too
_START = "import sys; sys.path[:] = sys.argv[1:]; from edgeattn.gpu import child; child.serve()"


def call(function: str, *arguments: object, seconds: float = TIMEOUT_SECONDS) -> Any:
    """`function` is "module:name". Its arguments and result cross as JSON. Any failure is Unsupported."""
    command = [sys.executable, "-c", _START, *map(str, sys.path)]
    request = json.dumps([function, arguments]).encode()
    try:
        done = subprocess.run(command, input=request, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Unsupported(f"the driver did not answer in {seconds:.0f} seconds") from None
    except (OSError, TypeError) as error:  # an embedded Python has no executable
        raise NotNow(f"no child process starts: {error}") from error

    _, marked, rest = done.stdout.decode(errors="replace").partition(_MARK)
    if not marked:
        last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        ending = _ending(done.returncode)
        lasting = ending in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE") and not _memory_is_limited()
        raise (Unsupported if lasting else NotNow)(": ".join([f"the driver crashed ({ending})", *last_words]))
    kind, value = json.loads(rest.splitlines()[0])
    if kind != "result":
        raise (NotNow if kind == "not now" else Unsupported)(value)
    return value


def serve() -> None:
    function, arguments = json.load(sys.stdin)
    with suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        answer = ("result", pkgutil.resolve_name(function)(*arguments))
    except MemoryError as error:
        answer = ("not now", str(error) or "out of memory")
    except Error as error:
        answer = ("not now" if _memory_is_limited() else "refusal", str(error))
    print(f"\n{_MARK}{json.dumps(answer)}", flush=True)


def _ending(code: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-code).name
    return f"exit code {code}"


def _memory_is_limited() -> bool:
    with suppress(ImportError):
        import resource

        return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    return False
