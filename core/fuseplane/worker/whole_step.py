"""Running each step as one compiled function, at the shape of a bucket."""

import sys
import time
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fuseplane.backend import Call, Program, Sampling, Step, TokenMasks, WholeStepRuntime
from fuseplane.backend.limits import BUCKET_EDITS, Bucket
from fuseplane.backend.whole_step import StepFunction
from fuseplane.compiler.plan import Plan
from fuseplane.compiler.selection import REFERENCE
from fuseplane.compiler.whole_step import ON_ANY_ARRAYS
from fuseplane.errors import PlatformError
from fuseplane.log import logger
from fuseplane.outputs import Logprobs
from fuseplane.worker.memory import MemoryPlan
from fuseplane.worker.messages import OtherTokens, Results, StepData
from fuseplane.worker.runner import Runner
from fuseplane.worker.staging import Staging

_READ = ("token_ids", "positions", "logit_rows", "sampling", "masks")  # the parts of a step that ops take


def padded_inputs(step: Step, bucket: Bucket, block_size: int, num_edits: int) -> dict[str, torch.Tensor]:
    """The step's tensors, by name, at the bucket's sizes. What lies past its counts is overwritten."""
    assert step.masks
    tokens, seqs, rows = bucket.tokens, bucket.seqs, bucket.logit_rows
    for tensor, first, end, value in step.padding(tokens, seqs, rows):
        tensor.numpy()[first:end] = value
    step.masks.indices.numpy()[step.num_logit_rows : rows] = -1
    tables = step.block_tables[:seqs, : -(-bucket.context // block_size)].numpy()
    is_used = np.arange(tables.shape[1]) * block_size < step.context_lens[:seqs, None].numpy()
    sizes = {"edit_starts": rows + 1, "edit_tokens": num_edits, "edit_values": num_edits}
    return {
        **{name: getattr(step, name)[:tokens] for name in ("token_ids", "positions", "slots")},
        "query_starts": step.query_starts[: seqs + 1],
        "context_lens": step.context_lens[:seqs],
        "block_tables": torch.from_numpy(tables * is_used),
        "logit_rows": step.logit_rows[:rows],
        **{name: tensor[: sizes.get(name, rows)] for name, tensor in vars(step.sampling).items()},
        "indices": step.masks.indices[:rows],
        "bits": step.masks.bits[:seqs],
    }


def step_of(inputs: Mapping[str, Any], bucket: Bucket) -> Step:
    """From the arrays of `padded_inputs`. Its counts are the bucket's."""

    def own(kind: Any) -> dict[str, Any]:
        return {name: inputs[name] for name in kind.__dataclass_fields__ if name in inputs}

    parts: dict[str, Any] = {"sampling": Sampling(**own(Sampling)), "masks": TokenMasks(**own(TokenMasks))}
    parts |= {"num_tokens": bucket.tokens, "num_seqs": bucket.seqs, "num_logit_rows": bucket.logit_rows}
    return Step(**own(Step), **parts, all_decode=bucket.is_decode)


def holding(owner: Any, arrays: Any) -> Any:
    """A packed weight or a cache like this one, on other arrays."""
    twin = copy(owner)
    twin.arrays = arrays
    return twin


def _run_step(
    program: Program, owners: list[Any], bucket: Bucket, weights: list[Any], cached: Any, inputs: Mapping[str, Any]
) -> tuple[Any, Any]:
    """Given its first three arguments, this is a `StepFunction`. `owners` has what each of `weights` stands for."""
    step, cache = step_of(inputs, bucket), holding(program.cache, cached)
    twins = {id(program.cache): cache} | {id(getattr(program.step, name)): getattr(step, name) for name in _READ}
    for owner, arrays in zip(owners, weights, strict=True):
        twins[id(owner)] = arrays if isinstance(owner, torch.Tensor) else holding(owner, arrays)

    def on_arrays(call: Call) -> Call:
        constants = {name: twins.get(id(arg), arg) for name, arg in call.constants.items()}
        run = ON_ANY_ARRAYS[call.site.op] if call.kernel == REFERENCE else call.run
        return replace(call, run=run, constants=constants)

    cache.plan(step)
    given = {slot: twins[id(tensor)] for slot, tensor in program.inputs.items()}
    outputs = replace(program, step=step, inputs=given, calls=tuple(map(on_arrays, program.calls))).run_eagerly()
    return outputs, cache.arrays


class WholeStepRunner(Runner):
    """Every bucket is compiled before the first step. Only the sampled tokens return to the host unless asked for."""

    runtime: WholeStepRuntime
    cache: Any  # a `KVCache` with `arrays`

    def __init__(self, plan: Plan, memory: MemoryPlan, programs: Mapping[int, Program], staging: Staging) -> None:
        """`programs` has one for each token range, by its longest step."""
        super().__init__(programs[max(programs)], staging, {})
        if not isinstance(self.runtime, WholeStepRuntime):
            platform = self.runtime.device.platform
            raise PlatformError(f"{platform} declares buckets; return a WholeStepRuntime from fuseplane_runtime")
        assert plan.step_shapes
        self._shapes, self._memory, self._block_size = plan.step_shapes, memory, plan.cache.block_size
        self._vocab_size = programs[max(programs)].outputs[0].spec.width
        self._functions: dict[Bucket, StepFunction] = {}
        self._has_cache = True  # False from when a step is given the cache until it has returned one
        constants = (arg for one in programs.values() for call in one.calls for arg in call.constants.values())
        held = (arg for arg in constants if isinstance(arg, torch.Tensor) or hasattr(arg, "arrays"))
        owners = list({id(arg): arg for arg in held if arg is not self.cache}.values())
        with self.runtime.active():
            to_array = self.runtime.to_array
            self._weights = [to_array(one.contiguous()) if torch.is_tensor(one) else one.arrays for one in owners]
            for bucket in self._shapes.buckets:
                program = programs[min(limit for limit in programs if limit >= bucket.tokens)]
                function = partial(_run_step, program, owners, bucket)
                self._functions[bucket] = function if plan.settings.enforce_eager else self.runtime.compile(function)
            if not plan.settings.enforce_eager:
                self._warm_up()

    def execute(self, data: StepData) -> Results[int]:
        cache, moves, step, self._outputs = self.cache, data.transfers, self.step, ()
        with self.runtime.active():
            if not self._has_cache:  # a step was interrupted, after which the engine has dropped every block
                cache.allocate(self._memory.num_blocks, self._memory.num_swap_blocks)
            self._has_cache = False
            methods = cache.swap_out, cache.copy_blocks, cache.swap_in
            for move, pairs in zip(methods, (moves.swap_out, moves.copies, moves.swap_in), strict=True):
                if pairs:
                    move(pairs)
            self._staging.fill(data)
            bucket = self._shapes.bucket_for(step.num_tokens, step.num_seqs, max(data.columns["context_lens"]))
            return self._run(bucket)[: data.num_sampled]

    def score(self, rows: Sequence[int], tokens: Sequence[int], others: Sequence[OtherTokens]) -> Results[Logprobs]:
        self._to_host("logits")
        return super().score(rows, tokens, others)

    def read(self, name: str, rows: Sequence[int]) -> Results[NDArray[np.float32]]:
        self._to_host(name)
        return super().read(name, rows)

    def _run(self, bucket: Bucket) -> list[int]:
        num_edits = min(bucket.logit_rows * self._vocab_size, max(BUCKET_EDITS, self._vocab_size))
        tensors = padded_inputs(self.step, bucket, self._block_size, num_edits)
        inputs = {name: self.runtime.to_array(tensor) for name, tensor in tensors.items()}
        self._outputs, self.cache.arrays = self._functions[bucket](self._weights, self.cache.arrays, inputs)
        self._to_host("tokens")
        self._has_cache = True
        return self.output("tokens").tolist()

    def _to_host(self, name: str) -> None:
        with self.runtime.active():
            pairs = zip(self._output_names, self._outputs, strict=True)
            self._outputs = tuple(self.runtime.to_tensor(one) if own == name else one for own, one in pairs)

    def _warm_up(self) -> None:
        """On steps that are all padding, and so store nothing."""
        self.step.query_starts[0] = self.step.sampling.edit_starts[0] = 0
        for count, bucket in enumerate(self._functions, 1):
            begin = time.perf_counter()
            self._run(bucket)
            sys.audit("fuseplane.bucket")  # by which the kit tells a long start from a hang
            seconds, kind = time.perf_counter() - begin, "decode" if bucket.is_decode else "prefill"
            shape = f"{kind} of {bucket.tokens} tokens, batch {bucket.seqs}, context {bucket.context}"
            logger.info("compiled bucket %d of %d in %.1f s: %s", count, len(self._functions), seconds, shape)
        self.cache.copy_blocks([(0, 0)])
        if self._memory.num_swap_blocks:
            self.cache.swap_out([(0, 0)])
            self.cache.swap_in([(0, 0)])
