"""Emulated times mean nothing, so read what the compilers made of each matmul's inner loop."""

import pytest

from assembly import inner_loops
from emulation import Build, case

# Each set's architecture, its int8 multiplication, and how many heights of tile it has code for.
SETS = {
    "avx2": ("x86_64", "vpmadd", 6),
    "avx512_vnni": ("x86_64", "vpdpbusd", 6),
    "neon": ("aarch64", "smlal", 6),
    "neon_dotprod": ("aarch64", "dot", 6),
    "neon_i8mm": ("aarch64", "mmla", 3),
}
EVERY_BUILD = pytest.mark.parametrize(
    ("build", "isa"),
    [case(Build(SETS[isa][0], cc), isa, id=f"{isa}-{cc}") for isa in SETS for cc in ("gcc", "clang")],
)


@EVERY_BUILD
def test_every_tile_stays_in_registers(workshop, build, isa):
    _, int8, heights = SETS[isa]
    (path,) = workshop.built(build).rglob(f"{isa}.c.o")
    loops = [loop for loop in inner_loops(path) if loop.multiplies and not loop.stores_results]
    for function in ("score", "weigh_values"):
        by_type = {"int8": [], "int4": [], "float16": [], "float32": []}
        for loop in (each for each in loops if each.function.startswith(function)):
            assert not loop.spills, f"{function} spills:\n{loop}"
            assert len(loop.copies) <= max(4, len(loop.multiplies) // 8), f"{function} copies:\n{loop}"
            kind = "int8" if int8 in loop.multiplies[0] else "float16" if "cvt" in str(loop) else "float32"
            by_type["int4" if "_aged" in loop.function else kind].append(len(loop.multiplies))
        for kind, sizes in by_type.items():
            wanted = heights if kind.startswith("int") else 6
            assert len(set(sizes)) >= wanted, f"{function} has clean {kind} loops only of sizes {sizes}"


@EVERY_BUILD
def test_every_matmul_tile_stays_in_registers(workshop, build, isa):
    (path,) = workshop.built(build).rglob(f"{isa}.c.o")
    loops = [loop for loop in inner_loops(path) if loop.function.startswith("matmul_")]
    for loop in loops:
        assert not loop.spills, f"{loop.function} spills:\n{loop}"
    found = {loop.function for loop in loops}
    for name in ("q4_int8", "any_q4_int8", "q8_float", "any_q8_float", "f32"):
        heights = {each.rpartition("_")[2] for each in found if each.startswith(f"matmul_{name}_")}
        assert heights > {"1", "2"}, f"matmul_{name} has loops only for {heights} rows"


@EVERY_BUILD
def test_the_convolution_and_the_delta_rule_multiply_whole_vectors(workshop, build, isa):
    (path,) = workshop.built(build).rglob(f"{isa}.c.o")
    whole = {"avx2": "%ymm", "avx512_vnni": "%zmm"}.get(isa, ".4s")
    for function, least in (("convolve", 1), ("delta_rule", 6)):
        loops = [loop for loop in inner_loops(path) if loop.function.startswith(function)]
        assert max(len(loop.multiplies) for loop in loops) >= least
        for loop in loops:
            for name, operands in loop.instructions:
                assert not name.startswith(("vfmadd", "fmadd", "fmla")) or whole in operands, str(loop)
