"""A transformers module without its weights. A step's tokens pass through it as one sequence."""

import copy
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from fuseplane.backend import AttentionLayer, KVCache, LinearWeight, PackedLinear, Parameter, TensorSpec
from fuseplane.compiler.graph import Value
from fuseplane.errors import CheckpointError, brief
from fuseplane.models.scope import Scope, Tracing
from fuseplane.ops import op

_IMPLEMENTATION = "fuseplane"
_OWNER = "_fuseplane_owner"  # an attribute of each submodule, by which attention finds its ForeignModule


class _Linear(nn.Module):
    """Gives zeros until it has its weight."""

    def __init__(self, spec: LinearWeight) -> None:
        super().__init__()
        self.spec = spec
        self.packed: PackedLinear | None = None
        self.weight = torch.empty(0, dtype=spec.dtype)  # some models ask it for its type

    def forward(self, x: Tensor) -> Tensor:
        spec, rows = self.spec, x.reshape(-1, x.shape[-1]).to(self.spec.dtype)
        dtype = torch.float32 if spec.role == "head" else spec.dtype
        out = self.packed(rows, dtype) if self.packed else rows.new_zeros(len(rows), spec.out_features, dtype=dtype)
        return out.view(*x.shape[:-1], spec.out_features)


class ForeignModule:
    def __init__(self, model_class: Any, config: Any, scope: Scope) -> None:
        self._name = model_class.__name__
        self._cache: KVCache | None = None
        self._layers: list[AttentionLayer] = []
        self._next_layer = 0
        self._config = config.get_text_config()
        kinds = set(getattr(self._config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds or not model_class._supports_attention_backend:
            raise self._unsupported(f"it has {min(kinds)} layers" if kinds else "its attention cannot be replaced")
        try:
            self._module = _build(model_class, config, scope.step.dtype)
            self._linears = _replace_linears(self._module, scope)
            self._tensors = _placeholders(self._module)
            self._names = {id(module): name for name, module in self._module.named_modules()}
            self._own(self._module)
            # A run on zeros shows the attention layers, and that nothing needs a weight that we have packed away.
            ids = torch.arange(2)
            self._width = self._run(ids, ids, ids).shape[1]
        except CheckpointError:
            raise
        except Exception as error:
            raise self._unsupported(brief(error)) from None
        if len(self._layers) != self._config.num_hidden_layers:
            raise self._unsupported("not every layer has one attention")

    def record(self, step: Tracing) -> Value:
        """One op, whose arguments are every weight and attention layer, so that they are planned like any other."""
        inputs = {"token_ids": step.token_ids, "positions": step.positions, "logit_rows": step.logit_rows}
        parts = {
            **{f"linear {name}": linear.spec for name, linear in self._linears.items()},
            **{f"tensor {name}": spec for name, spec in self._tensors.items()},
            **{f"layer {layer.index}": layer for layer in self._layers},
        }
        return cast(
            Value, step.recorder.call(transformers_module, {**inputs, "cache": step.cache, "module": self, **parts})
        )

    def logits_spec(self, logit_rows: TensorSpec) -> TensorSpec:
        return replace(logit_rows, row_shape=(self._width,), dtype=torch.float32)

    def __call__(
        self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor, cache: KVCache, parts: dict[str, Any]
    ) -> Tensor:
        """The weights and the cache are only lent, so that closing the engine frees them."""
        try:
            self._cache = cache
            for name, linear in self._linears.items():
                linear.packed = parts[f"linear {name}"]
            tensors = {name: parts[f"tensor {name}"] for name in self._tensors}
            return self._run(token_ids, positions, logit_rows, tensors)
        finally:
            self._cache = None
            for linear in self._linears.values():
                linear.packed = None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """Each is [1, heads, tokens, size], and the result is [1, tokens, heads, size]."""
        if self._cache is None:
            self._layers.append(self._describe(module, query, key, value, options))
            return query.transpose(1, 2).contiguous()
        layer = self._layers[self._next_layer]
        self._next_layer += 1
        query, key, value = (
            one[0].transpose(0, 1).flatten(1).to(self._cache.spec.dtype) for one in (query, key, value)
        )
        self._cache.write(layer, key, value)
        return self._cache.attend(layer, query, options.get("s_aux")).view(1, len(query), layer.num_heads, -1)

    def _run(
        self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor, tensors: dict[str, Tensor] | None = None
    ) -> Tensor:
        self._next_layer = 0
        inputs = {"input_ids": token_ids[None].long(), "position_ids": positions[None].long(), "use_cache": False}
        with torch.no_grad():
            output = torch.func.functional_call(
                self._module, tensors or {}, (), inputs | {"logits_to_keep": logit_rows.long()}
            )
        logits: Tensor = output.logits[0].float()
        return logits

    def _describe(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> AttentionLayer:
        if not options.get("is_causal", getattr(module, "is_causal", True)) or value.shape != key.shape:
            raise self._unsupported("its attention is not causal, or its keys and values differ in size")
        index, size = len(self._layers), query.shape[-1]
        kinds = getattr(self._config, "layer_types", None)
        slides = not kinds or kinds[min(index, len(kinds) - 1)] == "sliding_attention"
        return AttentionLayer(
            index=index,
            num_heads=query.shape[1],
            num_kv_heads=key.shape[1],
            head_size=size,
            scale=options.get("scaling") or size**-0.5,
            window=options.get("sliding_window", getattr(self._config, "sliding_window", None) if slides else None),
            module=self._names[id(module)],
            softcap=options.get("softcap"),
        )

    def _own(self, module: nn.Module) -> None:
        for submodule in module.modules():
            setattr(submodule, _OWNER, self)

    def _unsupported(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._name} cannot run on a paged cache ({reason}); choose another model")


@op(shape=lambda module, logit_rows, **_: module.logits_spec(logit_rows))
def transformers_module(
    token_ids: Tensor, positions: Tensor, logit_rows: Tensor, cache: KVCache, module: ForeignModule, **parts: Any
) -> Tensor:
    return module(token_ids, positions, logit_rows, cache, parts)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    return getattr(module, _OWNER).attend(module, query, key, value, options), None


def _without_storage(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def _build(model_class: Any, config: Any, dtype: torch.dtype) -> nn.Module:
    """With parameters on the meta device. Buffers such as RoPE's frequencies are in no checkpoint, and stay real."""
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    with register_module_parameter_registration_hook(_without_storage):
        module: nn.Module = model_class._from_config(
            copy.deepcopy(config), dtype=dtype, attn_implementation=_IMPLEMENTATION, experts_implementation="eager"
        )
    return module.eval()


def _replace_linears(module: Any, scope: Scope) -> dict[str, _Linear]:
    linears, head, table = {}, module.get_output_embeddings(), module.get_input_embeddings()
    names = {id(submodule): name for name, submodule in module.named_modules()}
    for name, child in list(module.named_modules()):
        if type(child) in (nn.Linear, Conv1D):
            width, in_features = child.weight.shape if type(child) is nn.Linear else child.weight.shape[::-1]
            is_tied = child.weight is table.weight
            stored_as = names[id(table)] if is_tied and child.bias is None else name
            role = "head" if child is head else "linear"
            linears[name] = _Linear(scope.weight(stored_as, width, in_features, role, child.bias is not None))  # type: ignore[arg-type]
            module.set_submodule(name, linears[name])
    return linears


def _placeholders(module: nn.Module) -> dict[str, Parameter]:
    """Describes the checkpoint's other tensors, and puts zeros that take no memory in their place."""
    described = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        described[name] = Parameter(name, tuple(tensor.shape), tensor.dtype)
        if isinstance(tensor, nn.Parameter):
            owner, _, attribute = name.rpartition(".")
            zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            setattr(module.get_submodule(owner), attribute, nn.Parameter(zeros, requires_grad=False))
    return described
