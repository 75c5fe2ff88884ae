"""The kernels of encoders and pooling against their references, for any backend."""

from itertools import accumulate

import torch

from fuseplane import ops
from fuseplane.backend import Sequences, StateLayer, States
from support.cache import integers
from support.native import activations, assert_rounding_apart


def sequences_of(lengths):
    """A stale sequence follows the last."""
    return Sequences(integers([0, *accumulate(lengths), 1 << 20]), integers([len(lengths)]))


def assert_attention_is_right(kernels, dtype, head_size, lengths):
    """The third sequence is NaN, which the others must not see. The second gives the same bits alone."""
    parts = {name: activations(sum(lengths), 2 * head_size, dtype) for name in ("query", "key", "value")}
    _, start, end, after, *_ = sequences_of(lengths).query_starts.tolist()
    for part in parts.values():
        part[end:after] = torch.nan
    args = {"head_size": head_size, "sequences": sequences_of(lengths)}
    actual, expected = kernels.run(ops.encoder_attention, **parts, **args), ops.encoder_attention(**parts, **args)
    kept = [*range(end), *range(after, sum(lengths))]
    assert_rounding_apart(actual[kept], expected[kept])
    assert actual[end:after].isnan().all()
    alone = {name: part[start:end] for name, part in parts.items()} | {"sequences": sequences_of(lengths[1:2])}
    assert kernels.run(ops.encoder_attention, head_size=head_size, **alone).equal(actual[start:end])


def assert_activations_are_right(kernels, dtype):
    for function in ("identity", "gelu", "gelu_tanh", "relu", "tanh"):
        for scale, out_dtype in ((1, None), (9, torch.float32)):
            args = {"x": activations(3, 1101, dtype, scale), "function": function, "out_dtype": out_dtype}
            assert_rounding_apart(kernels.run(ops.activate, **args), ops.activate(**args))
        args["x"][1, 7] = torch.nan
        assert kernels.run(ops.activate, **args).isnan().equal(args["x"].isnan())


def assert_pooling_is_right(kernels, dtype, mode):
    """One sequence starts afresh, one overwrites its source on the way, and one shares a source."""
    sequences, layer = sequences_of([4, 3, 1]), StateLayer(256, (139,), torch.float32)
    args = {"x": activations(8, 139, dtype), "positions": integers([0, 1, 2, 3, 9, 10, 11, 5]), "mode": mode}
    args["sequences"], pool = sequences, torch.randn(6, layer.end // 4).view(torch.uint8)
    assert_rounding_apart(kernels.run(ops.pool, **args), ops.pool(**args))
    slots = integers([-1, 0, 1]), integers([-1, 2, -1, 3, -1, 0, 4, 5])
    ours, theirs = (States(pool.clone(), *slots, *vars(sequences).values()) for _ in range(2))
    actual = kernels.run(ops.pool, states=ours, layer=layer, **args)
    assert_rounding_apart(actual, ops.pool(states=theirs, layer=layer, **args))
    assert_rounding_apart(ours.pool.view(torch.float32), theirs.pool.view(torch.float32))
