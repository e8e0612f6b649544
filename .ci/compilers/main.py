"""Prints what real GPUs' compilers make of the kernels, and fails if one is beyond its limits."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from builds import Build, builds
from compiled import compile_all, describe
from loops import instructions_per_multiply_add
from noop import GPUS

from edgeattn_vulkan.statistics import spills

LEAST_WAVES = {"adreno-750": 8}  # of 16, for a default

# Each driver's name for a column. Mali's "Threads" is 2 at full occupancy and 1 at half.
COLUMNS = {
    "registers": ("Registers used", "VGPRs", "Number of GPRs"),
    "waves": ("Max Waves Per Core", "Threads", "Subgroups per SIMD", "Max warps/SM"),
    "instructions": ("Instruction Count", "Instructions", "Instruction count"),
}


def figures(vendor: str, build: Build, result: dict) -> dict[str, float | None]:
    found = result["statistics"]
    row = {column: next(found[x] for x in names if x in found) for column, names in COLUMNS.items()}
    multiplies = build.variant.name == "matmul" or any("DOT" in name for name, _ in build.variant.switches)
    per = instructions_per_multiply_add(vendor, result["code"]) if multiplies else None
    return row | {"spills": spills(found), "per multiply-add": per and round(per / build.useful, 2)}


def faults(gpu: str, vendor: str, build: Build, row: dict) -> list[str]:
    found = ["spills"] if row["spills"] else []
    if build.default and row["waves"] < LEAST_WAVES.get(gpu, 0):
        found.append(f"under {LEAST_WAVES[gpu]} waves")
    most = build.most_per_multiply_add
    if most and vendor in ("qualcomm", "arm") and (row["per multiply-add"] or float("inf")) > most:
        found.append(f"over {most} instructions a multiply-add")
    return found


def title(build: Build) -> str:
    variant = build.variant
    switches = [name.lower() for name, on in variant.switches if on and not name.endswith("BITS")]
    bits = [
        f"{on}-bit" for name, on in variant.switches if name.endswith("BITS") and build.label == variant.name
    ]
    return " ".join([build.label, *bits, *switches, ",".join(str(value) for _, value in variant.constants)])


def report(gpu: str, options: argparse.Namespace) -> int:
    """Returns how many builds failed."""
    device = describe(gpu)
    wanted = [
        build
        for build in builds(device)
        if (build.default or not options.defaults) and re.search(options.kernel, title(build))
    ]
    if not wanted:
        sys.exit(f"no build for {gpu} matches {options.kernel!r}")
    print(f"\n{gpu}: {device.driver}; {' '.join(device.features)}. * marks a default.", flush=True)
    results, width = compile_all(gpu, [build.variant for build in wanted]), max(len(title(x)) for x in wanted)
    columns, failed = [*COLUMNS, "spills", "per multiply-add"], 0
    print(" " * (width + 2), *columns, sep="  ")
    for build in wanted:
        result, row = results[build.variant], {}
        if "failure" in result:
            problems = [result["failure"]]
        else:
            row = figures(device.vendor, build, result)
            problems = faults(gpu, device.vendor, build, row)
            if options.code:
                (options.code / gpu).mkdir(parents=True, exist_ok=True)
                (options.code / gpu / f"{title(build).replace(' ', '_')}.txt").write_text(result["code"])
        cells = [f"{'' if row.get(name) is None else row[name]:>{len(name)}}" for name in columns]
        verdict = f"{'FAILS' if build.held else 'only reported'}: {', '.join(problems)}" if problems else ""
        print(f"{'*' if build.default else ' '} {title(build):{width}}", *cells, verdict, sep="  ")
        failed += bool(problems and build.held)
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(prog=".ci/gpu-compilers", description=__doc__)
    parser.add_argument("-g", "--gpu", action="append", choices=GPUS, help="only this one; may be repeated")
    parser.add_argument("-k", "--kernel", default="", metavar="REGEX", help="only the rows whose names match")
    parser.add_argument("-d", "--defaults", action="store_true", help="leave out the tuner's candidates")
    parser.add_argument("--code", type=Path, metavar="FOLDER", help="write each build's machine code there")
    parser.add_argument("--run", nargs=argparse.REMAINDER, help="run Python with these arguments on each GPU")
    options = parser.parse_args()
    gpus = options.gpu or list(GPUS)
    if options.run:
        return max(run(gpu, options.run) for gpu in gpus)
    failed = sum(report(gpu, options) for gpu in gpus)
    print(f"\n{failed} failed" if failed else "\nall within their limits")
    return bool(failed)


def run(gpu: str, arguments: list[str]) -> bool:
    """Returns whether it failed."""
    python, environment = GPUS[gpu].python()
    return subprocess.run([*python, *arguments], env=environment).returncode != 0


if __name__ == "__main__":
    sys.exit(main())
