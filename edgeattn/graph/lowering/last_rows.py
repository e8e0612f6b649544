"""Compute only the rows whose logits are wanted, from the last op that keeps anything onward.

In most models that is the end of the last layer. In Gemma 4 it is every layer that shares keys, which is more
than half of the work on a prompt.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from edgeattn.program.ops import Attend, Elementwise, Gather, Join, MatMul, Norm, Op, operands, renamed


def gather_early(ops: dict[str, Op], rows: str, outputs: Sequence[str]) -> dict[str, Op]:
    """Move the Gathers by the host's `rows` before each op whose other rows nothing reads."""
    gathers = {
        name: sources[0]
        for name, op in ops.items()
        if isinstance(op, Gather)
        and op.indices == rows
        and len(sources := operands(op)) == len(op.sources) == 1
    }
    shared = {name for name, op in ops.items() if isinstance(op, Attend) and op.shared}
    movable = {name for name, op in ops.items() if isinstance(op, MatMul | Norm | Elementwise | Join)}
    late = _serving(ops, set(gathers), movable | shared, outputs)
    if not shared <= late or any(getattr(ops[name], "mask", None) for name in shared):  # they have one plan
        late = _serving(ops, set(gathers), movable, outputs)

    result: dict[str, Op] = {}

    def few(name: str) -> str:
        """The op with only the wanted rows of this one."""
        if name in late:
            return name
        result.setdefault(f"{name}/rows", Gather((name,), rows))
        return f"{name}/rows"

    for name, op in ops.items():
        if name in late:
            op = renamed(op, few)
            result[name] = replace(op, rows=rows) if isinstance(op, Attend) else op
        elif name not in gathers or name in outputs:
            result[name] = renamed(op, lambda x: few(gathers[x]) if x in gathers else x)
    return result


def _serving(ops: dict[str, Op], gathers: set[str], movable: set[str], outputs: Sequence[str]) -> set[str]:
    """The movable ops that serve only these gathers."""
    readers = defaultdict(set)
    for name, op in ops.items():
        for each in operands(op):
            readers[each].add(name)
    found, gathers = set[str](), gathers - set(outputs)
    for name in reversed(ops):
        if name in movable and name not in outputs and all(x in gathers or x in found for x in readers[name]):
            found.add(name)
    return found
