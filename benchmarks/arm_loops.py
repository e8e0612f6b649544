"""llvm-mca's estimates of the matmuls' inner loops on Arm cores, in cycles for 1,000 multiply-adds.

python benchmarks/arm_loops.py [--mca llvm-mca-22] [--peer SET OBJECT_FILE GEMV_FUNCTION GEMM_FUNCTION]

It cross-compiles the library with GCC and with Clang, by the project's own CMake files, so it needs what
`source .ci/emulators` installs, and llvm-22. An estimate assumes that every load hits the first cache.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from timing import print_header, print_row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from assembly import inner_loops
from emulation import Build, Workshop
from programs import run

# Cores that llvm-mca has a model of their own for. The N1 is the Cortex-A76 for servers, the N2 the A710,
# and the V2 the X3.
CORES = {
    "neon_dotprod": ("cortex-a55", "neoverse-n1"),
    "neon_i8mm": ("cortex-a510", "neoverse-n2", "neoverse-v2"),
}
ITERATIONS = 200
SHARING_ROWS = 128


def cycles(mca, core, loop):
    """Of one turn."""
    source = "again:\n" + re.sub(r"0x[0-9a-f]+$", "again", str(loop))
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", "-mattr=+dotprod", f"-iterations={ITERATIONS}"]
    return int(re.search(r"Total Cycles: +(\d+)", run(command, input=source))[1]) / ITERATIONS


def multiply_adds(loop, one_row):
    """An smmla does 32, for two rows."""
    each = {"sdot": 16, "smmla": 16 if one_row else 32}
    return sum(each.get(name, 0) for name in loop.multiplies)


def largest_loop(loops, function):
    own = [loop for loop in loops if loop.function == function]
    if not own:
        sys.exit(f"there is no inner loop in a function named {function}")
    return max(own, key=lambda loop: len(loop.instructions))


def estimates(mca, core, loops, one_row, many_rows, unpack=None):
    """Many rows are charged their share of `unpack`, whose turn makes 32 inputs of 8 outputs."""
    one, many = largest_loop(loops, one_row), largest_loop(loops, many_rows)
    shared = cycles(mca, core, largest_loop(loops, unpack)) / (32 * 8 * SHARING_ROWS) if unpack else 0
    each = (
        cycles(mca, core, one) / multiply_adds(one, True),
        cycles(mca, core, many) / multiply_adds(many, False) + shared,
    )
    return [*(f"{1000 * figure:.1f}" for figure in each), len(one.spills) + len(many.spills)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-22", help="version 19 or newer")
    parser.add_argument("--peer", nargs=4, action="append", default=[], help=f"SET is one of {list(CORES)}")
    arguments = parser.parse_args()
    ours = ("matmul_q4_int8_1", "matmul_q4_int8_6", "unpack_q4_int8")

    print_header(["Set", "Core", "Kernels", "One row", f"{SHARING_ROWS} rows", "Spills"])
    with tempfile.TemporaryDirectory() as scratch:
        workshop = Workshop(Path(scratch))
        for isa, cores in CORES.items():
            contenders = {
                f"edgeattn, {compiler}": (
                    next(workshop.built(Build("aarch64", compiler)).rglob(f"{isa}.c.o")),
                    *ours,
                )
                for compiler in ("gcc", "clang")
            }
            contenders |= {Path(peer[1]).stem: peer[1:] for peer in arguments.peer if peer[0] == isa}
            for core in cores:
                for name, (path, *functions) in contenders.items():
                    print_row(
                        [
                            isa,
                            core,
                            name,
                            *estimates(arguments.mca, core, list(inner_loops(path)), *functions),
                        ]
                    )


if __name__ == "__main__":
    main()
