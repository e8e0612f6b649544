"""The symbolic shapes, against those that onnxruntime meets when it runs the graph."""

import math

import numpy as np
import onnx
import pytest

import exports
from edgeattn.graph import source
from edgeattn.graph.facts import Facts
from edgeattn.graph.inference import learn
from edgeattn.graph.ports import Ports
from edgeattn.graph.sizes import divide, symbol, terms_of
from graphs import plain


@pytest.mark.parametrize(
    "name", ["optimum-bloom", "optimum-gpt2-eager", "dynamo-llama-opset18", "optimum-falcon"]
)
def test_every_shape_and_every_small_tensor_is_what_the_graph_computes(name):
    loaded = source.load(exports.path(name))
    facts = Facts(loaded)
    Ports(facts, one_row=False)
    for node in loaded.model.graph:
        learn(facts, node)
    values = [each for node in loaded.model.graph for each in node.outputs if not each.is_graph_output()]

    loop = exports.Loop(exports.plain(name), name)
    loop.step(np.ones((3, 7), np.int64))
    feeds = loop.feeds(np.ones((3, 5), np.int64))
    graph = onnx.load(exports.path(name))
    graph.graph.output.extend(onnx.ValueInfoProto(name=each.name) for each in values)
    names = [each.name for each in graph.graph.output]
    arrays = {**feeds, **dict(zip(names, plain(graph).run(None, feeds), strict=True))}
    symbols = {each: arrays[value.name].shape[axis] for each, (value, axis) in facts.origins.items()}

    def number(size):
        return sum(factor * math.prod(map(symbols.get, term)) for term, factor in terms_of(size).items())

    assert not [each for each in symbols if each.startswith("?")]
    for value in values:
        fact, array = facts[value], arrays[value.name]
        assert (tuple(map(number, fact.shape)), fact.dtype.numpy()) == (array.shape, array.dtype), value
        if fact.contents is not None and fact.contents.dtype == object:
            assert [number(each) for each in fact.contents.flat] == array.ravel().tolist(), value


def test_sizes_divide_only_when_the_quotient_is_whole():
    a, b = symbol("a"), symbol("b")
    assert divide(6 * a * (a + b), 2 * (a + b)) == 3 * a
    assert divide(a + b, a) is None
    assert divide(3 * a, 2) is None
