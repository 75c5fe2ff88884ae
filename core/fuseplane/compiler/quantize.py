"""Giving each linear kernel its input in the scheme that it consumes, through a node of its own."""

from torch import fx

from fuseplane import ops
from fuseplane.backend import InputScale, LinearWeight
from fuseplane.compiler.graph import Recorder, Value, op_nodes
from fuseplane.compiler.selection import Selector


def insert_quantization(graph: fx.Graph, selector: Selector) -> None:
    made: dict[tuple[object, ...], tuple[Value, Value]] = {}  # layers that want the same codes share them
    for node, op in list(op_nodes(graph)):
        weight, x = node.kwargs.get("weight"), node.kwargs.get("x")
        if op is not ops.linear or not isinstance(weight, LinearWeight) or not isinstance(x, fx.Node):
            continue
        if (scheme := selector.linear(weight).chosen.consumes(weight)) is None:
            continue
        scale = InputScale(weight) if scheme.has_static_scale else None
        recorder = Recorder(graph, node.meta["layer"])
        with graph.inserting_before(node):
            if (x, scheme, scale) not in made:
                made[x, scheme, scale] = ops.quantize(Value(x, recorder), scheme, scale)
            codes, scales = (Value(value.node, recorder) for value in made[x, scheme, scale])
            out = ops.quantized_linear(codes, scales, weight, scheme, scale, node.meta["spec"].dtype)
        node.replace_all_uses_with(out.node)
        graph.erase_node(node)
