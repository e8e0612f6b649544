"""Find the inner loops of the matmuls in an object file, on x86-64 or Arm."""

import re
from dataclasses import dataclass

from programs import run, tool

_LINE = re.compile(r"^ *([0-9a-f]+):\s+(\S+)[ \t]*([^#<\n]*(?:#-?[0-9][^<\n]*)?)", re.MULTILINE)
_BRANCH = re.compile(r"j[a-z]+|b|b\.\w+|[ct]bn?z")
_MULTIPLY = re.compile(r"vfmadd\d+ps|vpdpbusd|vpmaddubsw|vpmaddwd|fmla|smlal2?|sadalp|[su]dot|u?smmla")
_VECTOR = re.compile(r"%[xyz]mm\d|\b[vqd]\d+\b")
_STACK = re.compile(r"\(%rsp[,)]|-0x\w+\(%rbp\)|\[sp\b|\[x29, #-")
_COPY = re.compile(r"(v\d+\.\w+|%[xyz]mm\d+), (v\d+\.\w+|%[xyz]mm\d+)")


@dataclass(frozen=True)
class InnerLoop:
    function: str
    instructions: list[tuple[str, str]]

    @property
    def multiplies(self):
        return [name for name, _ in self.instructions if _MULTIPLY.fullmatch(name)]

    @property
    def spills(self):
        """Vector registers that go to or come from the stack."""
        moves = [each for each in self.instructions if _VECTOR.search(each[1]) and _STACK.search(each[1])]
        if any(name == "add" and operands.startswith("x29,") for name, operands in self.instructions):
            return [each for each in moves if "[x29" not in each[1]]  # it is no frame pointer here
        return moves

    @property
    def stores_results(self):
        """As the loop around a matmul does, once for each tile."""
        return any(
            _VECTOR.search(operands) and not _STACK.search(operands) and _stores(name, operands)
            for name, operands in self.instructions
        )

    @property
    def copies(self):
        """Moves from one vector register to another."""
        return [each for each in self.instructions if "mov" in each[0] and _COPY.fullmatch(each[1])]

    def __str__(self):
        return "\n".join(f"{name} {operands}" for name, operands in self.instructions)


def inner_loops(path):
    """Each stretch of straight code that ends in a branch to its own start."""
    listing = run([tool("llvm-objdump"), "-d", "--no-show-raw-insn", "--mattr=+dotprod,+i8mm", path])
    for function, body in re.findall(r"^[0-9a-f]+ <(\S+)>:\n(.*?)(?:\n\n|\Z)", listing, re.S | re.M):
        code = [(int(at, 16), name, operands.strip()) for at, name, operands in _LINE.findall(body)]
        since = 0
        for index, (_, name, operands) in enumerate(code):
            if _BRANCH.fullmatch(name) and (target := re.search(r"0x([0-9a-f]+)$", operands)):
                starts = [at for at, _, _ in code[since:index]]
                if int(target[1], 16) in starts:
                    first = since + starts.index(int(target[1], 16))
                    yield InnerLoop(function, [each[1:] for each in code[first : index + 1]])
                    since = index + 1


def _stores(name, operands):
    return name.startswith("st") or operands.endswith(")")
