"""Attention on a GPU backend, beside ncnn's Vulkan SDPA on the same device (`pip install ncnn`).

    python benchmarks/gpu.py [--backend vulkan] [--only decode|prefill] [--large] [--profile]

Both compute the same unmasked float32 attention, and their results are compared. Our time is a whole step
through the public cache API: upload, append, attend and download. ncnn's is the time that one more layer
adds to a net whose keys and values are already on the device, so it leaves out every transfer.
"""

import argparse
import functools
import importlib.util
import statistics

import numpy as np
from timing import interleaved, print_header, print_row, print_setting

import edgeattn
import edgeattn.gpu
from edgeattn.cache import RuntimeManager
from edgeattn.plugin.choice import choose

HEADS = ((9, 3, 64), (32, 8, 128))
SIZES = {"decode": (1024, 4096), "prefill": (128, 256, 512)}
LARGE_SIZES = {"decode": (1024, 4096, 16384), "prefill": (512, 2048)}


class Ncnn:
    """`layers` attentions in a row, each taking the last one's result as its queries."""

    def __init__(self, device: str, layers: int, *, half: bool) -> None:
        import ncnn

        class NoWeights(ncnn.DataReader):
            def read(self, buffer, size):
                return size

        self._mat, self._output = ncnn.Mat, f"q{layers}"
        self._net = net = ncnn.Net()
        net.opt.use_vulkan_compute = True
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = half
        names = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
        net.set_vulkan_device(names.index(device))
        lines = ["Input q 0 1 q0", "Input k 0 1 k", "Input v 0 1 v"]
        lines += [f"Split {x}s 1 {layers} {x} " + " ".join(f"{x}{i}" for i in range(layers)) for x in "kv"]
        lines += [f"SDPA a{i} 3 1 q{i} k{i} v{i} q{i + 1}" for i in range(layers)]
        text = "\n".join(["7767517", f"{len(lines)} {3 + 3 * layers}", *lines, ""])
        if net.load_param_mem(text) or net.load_model(NoWeights()):
            raise RuntimeError("ncnn refused the net")

    def __call__(self, *qkv: np.ndarray) -> np.ndarray:
        """All are contiguous (heads, tokens, dim)."""
        extractor = self._net.create_extractor()
        for name, x in zip(("q0", "k", "v"), qkv, strict=True):
            extractor.input(name, self._mat(x))
        status, out = extractor.extract(self._output)
        if status:
            raise RuntimeError(f"ncnn failed with status {status}")
        return np.array(out)


def our_step(backend, kv, q, k, v):
    """A call that adds the last len(q) tokens to a cache with the earlier ones, and attends over all."""
    past = len(k) - len(q)
    manager = RuntimeManager(
        layers=1, kv_heads=k.shape[1], head_dim=k.shape[2], kv=kv, backend=backend, capacity_hint=len(k)
    )
    cache = manager.new()
    with manager.uneven_step([(cache, past, 0)]) as step:
        step.attend(0, q[:0], k[:past], v[:past])

    def call():
        cache.truncate(past)
        with manager.step([(cache, len(q))]) as step:
            return step.attend(0, q, k[past:], v[past:], causal=False)

    return call


def measure(options, nets, heads, queries, keys):
    """Our seconds with a float32 and an int8 cache, then the peer's in the faster of its two precisions."""
    rng = np.random.default_rng(0)
    shapes = ((queries, heads[0]), (keys, heads[1]), (keys, heads[1]))
    qkv = [rng.standard_normal((*shape, heads[2]), np.float32) for shape in shapes]
    by_head = [np.ascontiguousarray(x.transpose(1, 0, 2)) for x in qkv]
    ours = {kv: our_step(options.backend, kv, *qkv) for kv in ("float32", "int8")}
    theirs = {}
    if nets:
        np.testing.assert_allclose(ours["float32"](), nets[False, 1](*by_head).transpose(1, 0, 2), atol=1e-3)
        trial = interleaved(
            {half: functools.partial(nets[half, 1], *by_head) for half in (False, True)}, rounds=1
        )
        half = min(trial, key=lambda each: trial[each].seconds)
        theirs = {layers: functools.partial(nets[half, layers], *by_head) for layers in (1, 3)}
    times = interleaved(ours | theirs, rounds=options.rounds)
    if options.profile:
        with edgeattn.gpu.profile(options.backend) as kernels:
            ours["int8"]()
        print("int8:", ", ".join(f"{name} {seconds * 1e3:.2f} ms" for name, seconds in kernels.items()))
    return [times[kv].seconds for kv in ours] + ([(times[3].seconds - times[1].seconds) / 2] if nets else [])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", default="vulkan")
    parser.add_argument("--only", choices=SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--large", action="store_true", help="longer contexts, as a real GPU gets anyway")
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    options = parser.parse_args()

    choice = choose(options.backend, None, [])
    device = choice.backend.probe().devices[choice.target.device]
    compare = choice.backend.name == "vulkan" and importlib.util.find_spec("ncnn") is not None
    precisions = (False, True) if compare else ()
    nets = {(half, layers): Ncnn(device.name, layers, half=half) for half in precisions for layers in (1, 3)}
    print_setting(*["ncnn"] * compare)
    print(device.name, "(software driver)" * device.software, device.details["driver"])

    for role, sizes in (SIZES if device.software and not options.large else LARGE_SIZES).items():
        if options.only not in (None, role):
            continue
        peer_columns = ("ncnn, ms", "ncnn / float32") * compare
        print_header((f"{role}: heads", "keys", "float32, ms", "int8, ms", *peer_columns))
        ratios = []
        for heads in HEADS:
            for keys in sizes:
                seconds = measure(options, nets, heads, 1 if role == "decode" else keys, keys)
                cells = [f"{each * 1e3:.1f}" for each in seconds]
                if compare:
                    ratios.append(seconds[2] / seconds[0])
                    cells.append(f"{ratios[-1]:.2f}")
                print_row(("/".join(map(str, heads)), keys, *cells))
        if ratios:
            print(f"\n{role}: {statistics.geometric_mean(ratios):.2f}x ncnn (geometric mean)")


if __name__ == "__main__":
    main()
