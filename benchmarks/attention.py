"""The CPU kernels beside onnxruntime and PyTorch, and beside the machine's limits.

python benchmarks/attention.py [decode] [prefill] [shapes] [paged] [threads] [growth]
"""

import argparse
import importlib.util
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean, median

import numpy as np
from steps import Step, StepShape, edgeattn_step, onnxruntime_step, torch_step
from threadpoolctl import threadpool_limits
from timing import interleaved, print_header, print_row, print_setting

import edgeattn

HEADS = ((9, 3, 64), (32, 8, 128))
KV = ("int8", "float16", "float32")
GROUPINGS = ((32, 32), (32, 8), (32, 4), (32, 1), (16, 4), (16, 2))
GEMM = 768


def reader(nbytes: int) -> Callable[[], object]:
    """Reads that many bytes as fast as one core can: BLAS's dot product of two arrays."""
    a, b = np.ones((2, nbytes // 8), np.float32)
    return partial(np.dot, a, b)  # unlike @, it releases the GIL


def multiplier() -> Callable[[], object]:
    """GEMM**3 float32 multiply-adds as fast as one core can: BLAS's matmul."""
    a, out = np.ones((2, GEMM, GEMM), np.float32)
    return partial(np.matmul, a, a.copy(), out=out)


def require_agreement(steps: dict[str, Step]) -> None:
    expected = steps["ort float32"]().copy()
    for name, step in steps.items():
        if (error := np.linalg.norm(step() - expected) / np.linalg.norm(expected)) > 0.05:
            raise SystemExit(f"{name} computes something else than onnxruntime: the error is {error:.3f}")


def against_peers(shapes: list[StepShape], rounds: int) -> None:
    """int8 is held against the faster of onnxruntime's two caches, and the others against its float32."""
    peers = ["ort float32", "ort int8", *(["torch"] if importlib.util.find_spec("torch") else [])]
    decode = shapes[0].tokens == 1
    limit = "bandwidth" if decode else "float32 GEMM"
    print_header(
        [
            "Heads",
            "Keys",
            *(f"{name}, ms" for name in peers),
            *(f"{kv}: ms, ratio, share of {limit}" for kv in KV),
            "Spread",
        ]
    )
    ratios: dict[str, list[float]] = {kv: [] for kv in KV}
    for shape in shapes:
        ours = {kv: edgeattn_step(shape, kv) for kv in KV}
        steps = {kv: step for kv, (step, _) in ours.items()}
        steps |= {f"ort {kv}": onnxruntime_step(shape, kv) for kv in ("float32", "int8")}
        steps |= {"torch": torch_step(shape)} if "torch" in peers else {}
        require_agreement(steps)
        limits = {
            f"limit {kv}": reader(nbytes) if decode else multiplier() for kv, (_, nbytes) in ours.items()
        }
        times = interleaved(steps | limits, rounds=rounds, turn=0.1)

        cells = []
        for kv in KV:
            seconds, rivals = times[kv].seconds, peers[: 2 if kv == "int8" else 1]
            ratios[kv].append(min(times[name].seconds for name in rivals) / seconds)
            ideal = times[f"limit {kv}"].seconds * (1 if decode else shape.multiply_adds / GEMM**3)
            cells.append(f"{seconds * 1e3:,.2f}, {ratios[kv][-1]:.2f}x, {ideal / seconds:.0%}")
        spread = max(times[name].spread for name in steps)
        print_row(
            [
                shape,
                f"{shape.keys:,}",
                *(f"{times[name].seconds * 1e3:,.2f}" for name in peers),
                *cells,
                f"{spread:.0%}",
            ]
        )
    print_row(
        [
            "Geometric mean",
            *[""] * (1 + len(peers)),
            *(f"**{geometric_mean(ratios[kv]):.2f}x**" for kv in KV),
            "",
        ]
    )


def decode(rounds: int) -> None:
    against_peers([StepShape(*heads, 1, keys) for heads in HEADS for keys in (1024, 4096, 16384)], rounds)


def prefill(rounds: int) -> None:
    against_peers([StepShape(*heads, keys, keys) for heads in HEADS for keys in (512, 2048)], rounds)


def shapes(rounds: int) -> None:
    """int8 decode: milliseconds, and the ratio to the faster of onnxruntime's caches."""
    lengths = (128, 512, 1024, 2048, 4096)
    print_header(["Heads", *(f"{keys:,} keys" for keys in lengths)])
    for heads in ((*grouping, dim) for dim in (64, 128) for grouping in GROUPINGS):
        cells = []
        for shape in (StepShape(*heads, 1, keys) for keys in lengths):
            steps = {kv: onnxruntime_step(shape, kv) for kv in ("float32", "int8")}
            times = interleaved({"ours": edgeattn_step(shape, "int8")[0], **steps}, rounds=rounds, turn=0.01)
            ours = times.pop("ours").seconds
            cells.append(f"{ours * 1e3:.3g}, {min(each.seconds for each in times.values()) / ours:.1f}x")
        print_row([shape, *cells])


def paged(rounds: int) -> None:
    """A float32 decode over shuffled pages of 16, 32 and 64: its time over that of contiguous keys."""
    lengths = (128, 1024, 4096)
    print_header(["Heads", *(f"{keys:,} keys" for keys in lengths)])
    ratios: list[list[float]] = []
    for heads in ((*grouping, dim) for dim in (64, 128) for grouping in GROUPINGS):
        for shape in (StepShape(*heads, 1, keys) for keys in lengths):
            q, k, v = shape.tensors
            dense = [np.ascontiguousarray(x.transpose(1, 0, 2)[None]) for x in (q, k, v)]
            calls = {"dense": partial(edgeattn.attention, *dense, backend="cpu", threads=1)}
            for size in (16, 32, 64):
                order = np.random.default_rng(0).permutation(shape.keys // size)
                pools = [x.reshape(-1, size, *x.shape[1:])[order] for x in (k, v)]
                plan = {"query_lens": [1], "kv_lens": [shape.keys], "key_table": np.argsort(order)[None]}
                calls[f"{size}"] = partial(
                    edgeattn.paged_attention, q, *pools, **plan, backend="cpu", threads=1
                )
            dense_time, *others = interleaved(calls, rounds=4 * rounds, turn=0.005).values()
            ratios.append([each.over(dense_time) for each in others])
        print_row([shape, *(", ".join(f"{each:.2f}" for each in row) for row in ratios[-len(lengths) :])])
    print("\nGeometric means:", *(f"{geometric_mean(each):.2f}" for each in zip(*ratios, strict=True)))


def threads(rounds: int) -> None:
    """Two threads over one, and the same for work that they do not share at all."""
    print_header(["Step", *KV])
    for shape in (
        StepShape(9, 3, 64, 2048, 2048, 2),
        StepShape(32, 8, 128, 512, 512, 2),
        StepShape(8, 1, 128, 1, 32768),
        StepShape(32, 1, 128, 1, 32768),
    ):
        cells = []
        for kv in KV:
            one, two = interleaved(
                {f"{n}": edgeattn_step(shape, kv, n)[0] for n in (1, 2)}, rounds=3 * rounds, turn=0.05
            ).values()
            cells.append(f"{one.over(two):.2f}x")
        print_row([f"{'Decode at' if shape.tokens == 1 else 'Prefill of'} {shape.keys:,}, {shape}", *cells])

    print_header(["What the machine gives", "Two threads over one"])
    controls = {"Reading 256 MiB": partial(reader, 2**27), "float32 GEMM": multiplier}
    with ThreadPoolExecutor(2) as pair:
        for name, make in controls.items():
            halves = (make(), make())
            calls = {"one": partial(call_each, map, halves), "two": partial(call_each, pair.map, halves)}
            one, two = interleaved(calls, rounds=3 * rounds).values()
            print_row([name, f"{one.over(two):.2f}x"])


def call_each(mapping: Callable[..., Iterable[object]], calls: Iterable[Callable[[], object]]) -> None:
    list(mapping(lambda call: call(), calls))


def growth(rounds: int) -> None:
    """Eight int8 layers of 9/3/64. An append is a step whose query sees one key, growth included."""
    print_header(["Tokens", "Cache, MiB", "Append, µs", "Decode, ms"])
    manager = edgeattn.CacheManager(layers=8, kv_heads=3, head_dim=64, backend="cpu", threads=1)
    cache, (q, k, v) = manager.new(), StepShape(9, 3, 64, 1000, 1000).tensors

    def step(tokens: int, window: int | None) -> float:
        start = time.perf_counter()
        with manager.step([(cache, tokens)]) as step:
            for layer in range(8):
                step.attend(layer, q[:tokens], k[:tokens], v[:tokens], window=window)
        return time.perf_counter() - start

    for length in (1000, 10_000, 100_000):
        while len(cache) < length:
            step(min(1000, length - len(cache)), 1)
        nbytes = manager.nbytes
        append = median(np.mean([step(1, 1) for _ in range(64)]) for _ in range(rounds))
        whole = median(step(1, None) for _ in range(rounds))
        print_row([f"{length:,}", f"{nbytes / 2**20:.1f}", f"{append * 1e6:.0f}", f"{whole * 1e3:.3g}"])


def main() -> None:
    parts = {part.__name__: part for part in (decode, prefill, shapes, paged, threads, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    print_setting("onnxruntime", "numpy")
    print(next(backend for backend in edgeattn.backends() if backend.name == "cpu").devices[0].name)
    with threadpool_limits(1):
        for name in arguments.parts or parts:
            print(f"\n## {name}")
            parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
