"""Find GroupQueryAttention's lengths among the feeds, since the session plans a step before the graph runs.

seqlens_k              an input, or ReduceSum(mask) - 1
total_sequence_length  an input, a sum of the inputs' sizes such as the mask's width, or the longest row
"""

import onnx_ir as ir

from edgeattn.graph.facts import Facts
from edgeattn.graph.nodes import RESHAPES, NoMatch, behind, kind, made_by
from edgeattn.graph.ports import input_behind
from edgeattn.graph.site import Scope
from edgeattn.graph.sizes import Size, symbol, symbols_of, terms_of
from edgeattn.program.manifest import Cache, Total


def cache(scope: Scope, seqlens: ir.Value, total: ir.Value, tokens: Size) -> Cache:
    facts = scope.builder.facts
    last, mask = _plain(seqlens), None
    if (less_one := made_by(last, "Sub")) and facts.number(less_one.inputs[1]) == 1:
        mask = _summed_mask(facts, less_one.inputs[0])
    fed, counted = mask or input_behind(facts, last), _axis_of(facts, tokens)
    if fed is None or counted is None:
        raise NoMatch("its lengths come neither from the model's mask nor from an input")
    found = Cache("packed", str(fed.name), mask is not None, counted, total=_total(facts, total, last, mask))
    if scope.notes.packed not in (None, found):  # the session feeds the graph one set of positions
        raise NoMatch("its lengths are not those of the attentions before it")
    scope.notes.packed = found
    if mask is not None:
        scope.notes.binary_inputs.add(str(mask.name))
    return found


def _plain(value: ir.Value | None) -> ir.Value | None:
    return behind(value, "Cast", "Identity", *RESHAPES)


def _summed_mask(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    """The model's input whose rows add up to `value`."""
    count = made_by(_plain(value), "ReduceSum")
    if count is None or facts.ints(count, 1, "axes") not in ([1], [-1]):
        return None
    facts.shape(count.inputs[0], 2)
    return input_behind(facts, count.inputs[0])


def _axis_of(facts: Facts, size: Size) -> tuple[str, int] | None:
    """An input of the model, and an axis of it that has this size."""
    name = min(symbols_of(size), default="")
    places = [facts.origins[name]] if size == symbol(name) else []
    if isinstance(size, int):
        inputs = facts.source.model.graph.inputs
        places = [(each, 1) for each in inputs if (facts[each].shape or ())[1:2] == (size,)]
    return next(((str(x.name), axis) for x, axis in places if input_behind(facts, x) is x), None)


def _total(facts: Facts, total: ir.Value, last: ir.Value | None, mask: ir.Value | None) -> Total:
    value, added = _plain(total), 0
    if (contents := facts[total].contents) is not None and contents.size == 1 and None not in contents:
        terms = dict(terms_of(contents.flat[0]))
        constant = terms.pop((), 0)
        axes = [_axis_of(facts, symbol(term[0])) for term, times in terms.items() if len(term) == times == 1]
        if len(found := [each for each in axes if each is not None]) == len(terms):
            return Total(constant, tuple(sorted(found)))
    while value is not last and (node := made_by(value, "Add", "ReduceMax")):
        if (number := facts.number(node.inputs[1]) if kind(node) == "Add" else 0) is None:
            break
        value, added = _plain(node.inputs[0]), added + int(number)
    if value is last:
        return Total(added - 1, longest=True)
    if mask is not None and _summed_mask(facts, value) is mask:
        return Total(added, longest=True)
    if (fed := input_behind(facts, value)) is not None:
        return Total(added, fed=str(fed.name))
    raise NoMatch("its total length comes neither from an input, nor from their sizes, nor from its lengths")
