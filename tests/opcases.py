"""Seeded models of one attention op each, with steps to feed them, to hold against onnxruntime.

A generator draws the op's attributes, inputs and outputs, and whether the model's sizes are fixed or named.
"""

from dataclasses import dataclass, field

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import graphs

MICROSOFT = "com.microsoft"
PASTS = {"past_key": "present_key", "past_value": "present_value", "past": "present"}


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.float16 if self.chance(0.2) else np.float32

    def chance(self, share=0.5):
        return bool(self.rng.random() < share)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high, shape=None):
        numbers = self.rng.integers(low, high + 1, shape)
        return numbers if shape else int(numbers)

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def some(self, share=0.3, **choices):
        """Each of these attributes with that chance, and with one of its values."""
        return {name: self.one(*values) for name, values in choices.items() if self.chance(share)}

    def tables(self, *shape):
        angles = self.normal(*shape) * 3
        return {"cos": np.cos(angles), "sin": np.sin(angles)}


@dataclass
class OpCase:
    nodes: list
    outputs: list
    steps: list
    """The feeds. After the first step the pasts are the presents, and are left out."""
    axes: dict
    """For each input, the names of its sizes, with "_" for a size that is always fixed."""
    constants: dict = field(default_factory=dict)
    opset: int = 23
    unspecified: dict = field(default_factory=dict)
    """For (step, output), an index of what onnxruntime does not promise."""
    shares_buffers: bool = False

    def model(self, dtype, *, named):
        def port(name, x):
            axes = self.axes.get(name, "").split() if named else []
            shape = [
                n if axis == "_" else axis for n, axis in zip(x.shape, axes or "_" * x.ndim, strict=True)
            ]
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

        inputs = [port(*each) for each in self.steps[0].items()]
        floats = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        outputs = [helper.make_tensor_value_info(name, floats, None) for name in self.outputs]
        constants = [numpy_helper.from_array(np.asarray(x), name) for name, x in self.constants.items()]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _node(op, order, given, outputs, domain=MICROSOFT, **attributes):
    inputs = " ".join(name if name in given else "-" for name in order.split()).rstrip(" -").split()
    return helper.make_node(op, [name.strip("-") for name in inputs], outputs, domain=domain, **attributes)


def _fix_some(draw, case, *names):
    """Make constants of some of these inputs, which are the same in every step."""
    for name in names:
        if name in case.steps[0] and draw.chance():
            case.constants[name] = case.steps[0][name]
            for feeds in case.steps:
                del feeds[name]
    return case


def group_query(draw):
    kv_heads, dim = draw.one(1, 2, 3), draw.one(16, 32, 48)
    heads, batch = kv_heads * draw.one(1, 3), draw.one(1, 1, 2, 3)
    attributes = draw.some(
        scale=(0.0, 0.3, -0.2), softcap=(0.0, 2.0, 2.0, -1.0), smooth_softmax=(-1, 0, 1, 1, 2)
    )
    attributes |= draw.some(0.6, do_rotary=(1, 1, 1, 1, 0, 2), rotary_interleaved=(0, 1, 1, 2))
    attributes |= draw.some(0.4, local_window_size=(-1, -2, 0, 1, 2, 3, 4, 5, 64)) or draw.some(
        0.2, causal=(0, 1)
    )
    attributes |= draw.some(0.04, qk_output=(1, 2))
    past = draw.one("none", "growing", "growing", "buffer", "buffer")
    window, slots = attributes.get("local_window_size", 0), draw.one(24, 90)
    evicts = past == "buffer" and window > 0 and draw.chance(0.4)
    if evicts:
        attributes["sliding_window_cache"], slots = 1, window + draw.one(0, 3)
    from_mask, packed, has_bias, has_sinks, has_positions = map(draw.chance, (0.35, 0.4, 0.35, 0.3, 0.4))
    total_from = (
        draw.one("mask", "mask", "longest") if from_mask else draw.one("fed", "fed", "fed", "longest")
    )
    shared_keys = past == "buffer" and not (packed or evicts) and draw.chance(0.06)
    bias_axes, extra_positions = (draw.one(1, batch), draw.one(1, heads)), draw.one(0, 0, 0, 2)
    tables = draw.tables(200, draw.one(8, dim // 2)) if "do_rotary" in attributes else {}

    held = 0 if past == "none" or draw.chance() else draw.between(1, 12 if slots == 24 or evicts else 70)
    slots = held if past == "growing" else slots
    ends, steps, unspecified = draw.between(1, held, batch) if held else np.zeros(batch, int), [], {}
    ends[0] = held
    pasts = {name: draw.normal(batch, kv_heads, slots, dim) for name in ("past_key", "past_value")}
    for step in range(1 if past == "none" else draw.between(1, 3)):
        first = not ends.any()
        tokens = draw.between(1, 4) if first or batch == 1 else 1
        if not first and not evicts and draw.chance(0.25):  # a rollback, or a jump into the unused slots
            ends = np.clip(ends + draw.between(-2, 1, batch), 1, slots - 4 * (past == "buffer"))
        ends = ends + tokens
        if first and not evicts and draw.chance():
            ends[1:] = draw.between(1, tokens, batch)[1:]
        total = int(ends.max())
        if past == "growing" and total_from != "longest":
            total = slots + tokens
        elif past == "buffer" and total_from != "longest" and not (first or evicts) and draw.chance():
            total = slots
        slots = slots if evicts else max(slots, total)

        feeds = {"q": draw.normal(batch, tokens, (heads + 2 * kv_heads * packed) * dim), **tables}
        if not packed:
            feeds |= {name: draw.normal(batch, tokens * (not shared_keys), kv_heads * dim) for name in "kv"}
        if from_mask:
            feeds["mask"] = (np.arange(total) < ends[:, None]).astype(np.int64)
        else:
            feeds["last"] = (ends - 1).astype(np.int32)
        if total_from == "fed":
            feeds["total"] = np.array([total], np.int32)
        if has_positions:
            feeds["positions"] = draw.between(0, 100, (batch, tokens + extra_positions))
        if has_bias:
            feeds["bias"] = draw.normal(*bias_axes, tokens, total)
        if has_sinks:
            feeds["sinks"] = draw.normal(heads)
        steps.append(feeds | (pasts if past != "none" and not step else {}))

        at_once = slots - window + 1
        used = ends - at_once * np.ceil(np.maximum(ends - slots, 0) / at_once) if evicts else ends
        if first and (from_mask or window > 0):  # onnxruntime's kernels differ on the window of padding
            unspecified[step, "out"] = np.arange(tokens) >= ends[:, None]
        if evicts or (from_mask and not held):
            unused = np.arange(slots if past != "none" else total) >= used[:, None, None]
            unused &= evicts or np.arange(unused.shape[2]) < steps[0]["q"].shape[1]
            unspecified[step, "present_key"] = unspecified[step, "present_value"] = unused.repeat(kv_heads, 1)
        if from_mask and ends.min() < tokens:
            break  # a later step might count the padding's slots as its past

    make, nodes = helper.make_node, []
    if from_mask:
        nodes += [
            make("ReduceSum", ["mask", "one"], ["ends"], keepdims=0),
            make("Sub", ["ends", "one"], ["less"]),
        ]
        nodes += [make("Cast", ["less"], ["last"], to=6)]
    if total_from == "mask":
        nodes += [make("Shape", ["mask"], ["width"], start=1), make("Cast", ["width"], ["total"], to=6)]
    elif total_from == "longest":
        nodes += [make("ReduceMax", ["last"], ["most"]), make("Add", ["most", "one32"], ["total"])]
    outputs = ["out", "present_key", "present_value", "scores"][: 3 + ("qk_output" in attributes)]
    order = "q k v past_key past_value last total cos sin positions bias sinks"
    attributes |= {"num_heads": heads, "kv_num_heads": kv_heads}
    nodes.append(_node("GroupQueryAttention", order, {*steps[0], "last", "total"}, outputs, **attributes))
    new = "B L _" if shared_keys and draw.chance() else "B S _"
    axes = {"q": "B S _", "k": new, "v": new, "last": "B", "mask": "B T", "bias": "_ _ S T"}
    axes |= dict.fromkeys(pasts, "B _ P _") | {"positions": "B W" if extra_positions else "B S"}
    constants = {"one": np.array([1]), "one32": np.int32(1)}
    case = OpCase(nodes, outputs, steps, axes, constants, 21, unspecified, shares_buffers=not evicts)
    return _fix_some(draw, case, "cos", "sin", "sinks")


def _padding(draw, kind, batch, queries, keys, *, may_hide_all):
    if kind == "B":
        return draw.between(int(not may_hide_all), keys, batch).astype(np.int32)
    if kind == "ends_and_starts":
        starts = draw.between(0, 2 * may_hide_all, batch)
        return np.concatenate([draw.between(1, keys, batch), starts]).astype(np.int32)
    shape = {"B T": (batch, keys), "B S T": (batch, queries, keys), "B _": (batch, 1)}[kind]
    mask = draw.rng.choice(draw.one([0, 1, 1], [0, 1, 1], [-1, 0, 1, 2]), shape).astype(np.int32)
    mask[..., 0] = mask[..., 0] if may_hide_all else 1
    return mask


def _may_hide_all(attributes, *, cross):
    """Under a filter value that leaves nothing of a score, a query that is itself padding gets zeros."""
    value, averages = attributes.get("mask_filter_value", 0), cross and attributes.get("unidirectional") != 1
    return value >= -1e4 or (averages and value < -1e30)


def _of_microsoft(draw):
    return draw.some(0.5, unidirectional=(0, 1, 1, 1, 2)) | draw.some(
        scale=(0.0, 0.3, -0.2), mask_filter_value=(-1.0, -1e4, -1e9, float(np.finfo(np.float32).min))
    )


def multi_head(draw):
    batch, heads, dim = draw.one(1, 2, 3), draw.one(1, 2, 4), draw.one(4, 8, 20)
    layout = draw.one("self", "self", "cross", "cross", "by head")
    has_past, attributes = layout != "by head" and draw.chance(), _of_microsoft(draw)
    value_dim = dim if has_past or draw.chance(0.7) else 12
    padding = draw.one(None, None, None, "B", "B T", "B T", "B S T")
    added = draw.chance(0.35) and (draw.one(1, batch), draw.one(1, heads))
    held, steps = draw.one(0, 1, 5, 70) * has_past, []
    for step in range(draw.between(1, 3)):
        queries = draw.one(1, 1, 2, 5)
        new = queries if layout == "self" else draw.one(1, 2, 3, 7)
        feeds = {"q": draw.normal(batch, queries, heads * dim)}
        for name, size in (("k", dim), ("v", value_dim)):
            feeds[name] = draw.normal(
                *((batch, heads, new, size) if layout == "by head" else (batch, new, heads * size))
            )
        if has_past and not step:
            feeds |= {name: draw.normal(batch, heads, held, dim) for name in ("past_key", "past_value")}
        held = held * has_past + new
        if padding:
            free = _may_hide_all(attributes, cross=new != queries)
            feeds["padding"] = _padding(draw, padding, batch, queries, held, may_hide_all=free)
        if added:
            feeds["added"] = draw.normal(*added, queries, held)
        steps.append(feeds)
    constants = {"bias": draw.normal(heads * (2 * dim + value_dim))} if draw.chance() else {}
    outputs = ["out", "present_key", "present_value", "scores"][
        : draw.one(*[3] * 9, 4) if has_past else draw.one(1, 3)
    ]
    order = "q k v bias padding added past_key past_value"
    node = _node("MultiHeadAttention", order, {*steps[0], *constants}, outputs, num_heads=heads, **attributes)
    new = {"self": "B S _", "cross": "B L _", "by head": "B _ L _"}[layout]
    axes = {"q": "B S _", "k": new, "v": new, "padding": padding, "added": "_ _ S T"}
    return OpCase([node], outputs, steps, axes | dict.fromkeys(PASTS, "B _ P _"), constants)


def projecting(draw):
    """com.microsoft's Attention, or QAttention."""
    batch, heads, dim = draw.one(1, 2, 3), draw.one(1, 2, 4), draw.one(4, 8)
    quantized, has_past, attributes = draw.chance(0.3), draw.chance(), _of_microsoft(draw)
    draw.dtype, widths = np.float32 if quantized else draw.dtype, [heads * dim] * 3
    if not (quantized or has_past) and draw.chance(0.3):
        attributes["qkv_hidden_sizes"] = widths = [heads * dim, heads * dim, heads * 12]
    padding = draw.one(None, None, "B", "B T", "B T", "B S T", "ends_and_starts", "B _")
    added = not quantized and draw.chance(0.35) and (draw.one(1, batch), draw.one(1, heads))
    held, steps = draw.one(0, 1, 5, 70) * has_past, []
    for step in range(draw.between(1, 3)):
        tokens = draw.one(1, 2, 5)
        x = (
            draw.between(0, 255, (batch, tokens, 16)).astype(np.uint8)
            if quantized
            else draw.normal(batch, tokens, 16)
        )
        feeds = {"x": x} | (
            {"past": draw.normal(2, batch, heads, held, dim)} if has_past and not step else {}
        )
        held = held * has_past + tokens
        if padding:
            free = _may_hide_all(attributes, cross=False)
            feeds["padding"] = _padding(draw, padding, batch, tokens, held, may_hide_all=free)
        if added:
            feeds["added"] = draw.normal(*added, tokens, held)
        steps.append(feeds)
    constants = {"w": draw.normal(16, sum(widths)) / 4, "bias": draw.normal(sum(widths))}
    op, order = "Attention", "x w bias padding past added"
    if quantized:
        op, order = "QAttention", "x w bias x_scale w_scale padding x_zero w_zero past"
        columns, kind = draw.one((), (sum(widths),)), draw.one(np.int8, np.uint8)
        constants |= {"w": draw.between(0, 50, (16, sum(widths))).astype(kind), "x_scale": np.float32(0.01)}
        constants |= {"w_scale": draw.rng.uniform(0.01, 0.02, columns).astype(np.float32)}
        constants |= draw.some(0.7, x_zero=[np.uint8(128)], w_zero=[np.full(columns, 25, kind)])
    outputs = ["out", "present"][: 1 + (has_past or (draw.chance(0.2) and widths[1] == widths[2]))]
    node = _node(op, order, {*steps[0], *constants}, outputs, num_heads=heads, **attributes)
    axes = {"x": "B S _", "padding": padding, "added": "_ _ S T", "past": "_ B _ P _"}
    return OpCase([node], outputs, steps, axes, constants)


def standard(draw):
    """Attention of ai.onnx."""
    opset, batch, kv_heads, dim = draw.one(23, 24, 25), draw.one(1, 2, 3), draw.one(1, 2), draw.one(4, 8, 20)
    heads, value_dim = kv_heads * draw.one(1, 3), draw.one(dim, dim, 12)
    by_head, has_past, square = draw.chance(), draw.chance(0.4), draw.chance()
    attributes = draw.some(0.5, is_causal=(0, 1, 1, 1, 2)) | draw.some(0.15, softmax_precision=(1, 11))
    attributes |= draw.some(scale=(0.3, 1.0, 0.0, -0.2), softcap=(0.0, 2.0, 2.0, -1.0))
    if opset == 25:
        attributes |= draw.some(0.4, left_window_size=(-1, 0, 1, 3), right_window_size=(-1, 0, 1, 3))
    if not by_head:
        attributes |= {"q_num_heads": heads, "kv_num_heads": kv_heads}
    has_lengths = opset > 23 and not has_past and draw.chance(0.4)
    mask = draw.one(None, None, None, "S T", "S T", "_ S T", "_ _ S T", "_ _ _ T")
    outer = {"_ S T": [draw.one(1, heads)], "S T": []}.get(mask, [draw.one(1, batch), draw.one(1, heads)])
    is_bool, short = draw.chance(), draw.chance(0.15)

    def operand(count, tokens, size):
        return draw.normal(*((batch, count, tokens, size) if by_head else (batch, tokens, count * size)))

    held, steps = draw.one(0, 1, 5, 70) * has_past, []
    for step in range(draw.between(1, 3)):
        queries = draw.one(1, 2, 5)
        new = queries if square else draw.one(1, 3, 7)
        feeds = {"q": operand(heads, queries, dim), "k": operand(kv_heads, new, dim)}
        feeds["v"] = operand(kv_heads, new, value_dim)
        if has_past and not step:
            feeds["past_key"] = draw.normal(batch, kv_heads, held, dim)
            feeds["past_value"] = draw.normal(batch, kv_heads, held, value_dim)
        held = held * has_past + new
        if mask:
            x = draw.normal(
                *outer, 1 if mask == "_ _ _ T" else queries, draw.between(1, held) if short else held
            )
            feeds["mask"] = (
                x > -0.7 if is_bool else np.where(x > -1, x, draw.one(-np.inf, -1e4, 0)).astype(x.dtype)
            )
        if has_lengths:
            feeds["lengths"] = draw.between(0, held, batch)
        steps.append(feeds)
    outputs = ["out", "present_key", "present_value", "scores"][: 3 if has_past or draw.chance(0.2) else 1]
    node = _node("Attention", "q k v mask past_key past_value lengths", steps[0], outputs, "", **attributes)
    new = ("B _ {} _" if by_head else "B {} _").format
    axes = {"q": new("S"), **dict.fromkeys("kv", new("S" if square else "L")), "mask": mask, "lengths": "B"}
    return OpCase([node], outputs, steps, axes | dict.fromkeys(PASTS, "B _ P _"), opset=opset)


def rotary(draw):
    """Either RotaryEmbedding, on the queries and the keys of an attention."""
    batch, heads, dim = draw.one(1, 2, 3), draw.one(1, 2, 4), draw.one(8, 16)
    domain, by_head, pairs = draw.one("", MICROSOFT), draw.chance(), draw.one(dim // 2, dim // 2, 2)
    attributes = draw.some(0.6, interleaved=(0, 1, 1, 2))
    if domain:
        attributes |= draw.some(0.1, scale=(1.0, 0.5), is_packed_batching=(0, 1))
    if 2 * pairs < dim or draw.chance():
        attributes |= {"num_heads": heads} | draw.some(0.9, rotary_embedding_dim=[2 * pairs])
    elif not (domain or by_head):
        attributes |= {"num_heads": heads}
    positions = draw.one("B S", "B S", "_ S", "_", "_ _") if domain else draw.one("B S", "B S", "_ S", None)
    tables, steps = draw.tables(40, pairs), []
    for _ in range(draw.between(1, 2)):
        tokens = draw.one(1, 2, 5)
        shape = (batch, heads, tokens, dim) if by_head else (batch, tokens, heads * dim)
        feeds = {name: draw.normal(*shape) for name in ("x", "y", "v")}
        if positions:
            sizes = [{"B": batch, "S": tokens, "_": 1}[axis] for axis in positions.split()]
            feeds |= tables | {"positions": draw.between(0, 30, sizes)}
        steps.append(feeds if positions else feeds | draw.tables(batch, tokens, pairs))
    order = "{} positions cos sin" if domain else "{} cos sin positions"
    nodes = [
        _node("RotaryEmbedding", order.format(x), steps[0], [turned], domain, **attributes)
        for x, turned in ("xq", "yk")
    ]
    counts = {} if by_head else {"q_num_heads": heads, "kv_num_heads": heads}
    nodes.append(helper.make_node("Attention", list("qkv"), ["out"], is_causal=draw.one(0, 1), **counts))
    axes = dict.fromkeys("xyv", "B _ S _" if by_head else "B S _") | {"positions": positions}
    if not positions:
        return OpCase(nodes, ["out"], steps, axes | dict.fromkeys(tables, "B S _"))
    return _fix_some(draw, OpCase(nodes, ["out"], steps, axes), "cos", "sin")


GENERATORS = (group_query, multi_head, projecting, standard, rotary)


def in_place(session, feeds):
    """onnxruntime's outputs when each present is bound to the memory of its past."""
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(np.array(x)) for name, x in feeds.items()}
    buffers = {PASTS[name]: value for name, value in values.items() if name in PASTS}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for port in session.get_outputs():
        if port.name in buffers:
            binding.bind_ortvalue_output(port.name, buffers[port.name])
        else:
            binding.bind_output(port.name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def compare(generator, seed, backend="cpu", **options):
    """Assert that all outputs of all steps are onnxruntime's. Says where the attention ran, if anywhere."""
    draw = Draw(seed)
    case = generator(draw)
    named = draw.chance(0.7)
    model, steps = case.model(draw.dtype, named=named), case.steps if named else case.steps[:1]
    try:
        theirs = graphs.plain(model)
    except Exception:
        return "onnxruntime refuses"
    ours, our_past, their_past = None, {}, {}
    for step, feeds in enumerate(steps):
        try:
            expected = theirs.run(None, feeds | their_past)
        except Exception:
            break
        ours = ours or graphs.fused(model, backend=backend, **options)
        results = ours.run(None, feeds | our_past)
        buffer = (feeds | their_past).get("past_key") if case.shares_buffers else None
        if np.shape(buffer) == expected[-1].shape and not (ours.report.left or ours._fallback.has_run):
            expected = in_place(theirs, feeds | their_past)
        for name, result, wanted in zip(case.outputs, results, expected, strict=True):
            # Adding -10,000 to a score leaves it three decimals.
            limit = 1e-2 if wanted.dtype == np.float16 else 3e-3 if {"padding", "mask"} & {*feeds} else 1e-4
            result = np.array(result)
            if (index := case.unspecified.get((step, name))) is not None:
                result[index] = wanted[index]
            where = f"{name} in step {step} of {generator.__name__} with seed {seed}"
            np.testing.assert_allclose(result, wanted, rtol=limit, atol=limit, err_msg=where, strict=True)
        pasts = {name: case.outputs.index(PASTS[name]) for name in PASTS if name in steps[0]}
        their_past = {name: expected[at] for name, at in pasts.items()}
        our_past = their_past if draw.chance(0.3) else {name: results[at] for name, at in pasts.items()}
    if ours is None:
        return "onnxruntime refuses"
    if ours.report.left:
        return f"left: {ours.report.left[0].reason}"
    return "fused" if ours._fallback._graph_session is None else "fell back"
