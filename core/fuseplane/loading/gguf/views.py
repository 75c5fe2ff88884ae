"""Undoing what llama.cpp's converter does to tensors: it stacks, joins, splits, reorders and shifts them.

A block of quantised values never spans two rows, so rows move without being decoded.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from math import prod

import numpy as np
import torch
from gguf.quants import dequantize

from fuseplane.loading.gguf.blocks import FLOATS
from fuseplane.loading.gguf.config import Config
from fuseplane.loading.gguf.header import Header, Stored
from fuseplane.loading.gguf.names import layer_names, outer_names

_LAYER = re.compile(r"(blk\.(\d{1,4})\.)(.*?)(\.weight|\.bias|)")
# The converter moves the halves of these architectures' query and key heads into pairs of neighbours.
_PAIRED = ("llama", "granite", "smollm3", "mistral3")
_ADDS_ONE = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")  # to the weights of norms


@dataclass(frozen=True)
class View:
    """One of the original model's tensors."""

    stored: Stored
    shape: tuple[int, ...]
    first: int = 0  # its first row in the stored tensor, which is taken as rows of this one's size
    order: np.ndarray | None = None  # its rows, counted from `first`, unless they follow each other
    heads: np.ndarray | None = None  # where each head's inputs are stored, if they were reordered
    change: Callable[[torch.Tensor], torch.Tensor] | None = None  # of the values, in float32

    @property
    def head_size(self) -> int | None:
        return None if self.heads is None else self.shape[1] // len(self.heads)

    def rows(self, chosen: range | np.ndarray) -> "View":
        shape = (len(chosen), *self.shape[1:])
        if isinstance(chosen, range) and self.order is None:
            return replace(self, shape=shape, first=self.first + chosen.start)
        return replace(
            self, shape=shape, order=(np.arange(self.shape[0]) if self.order is None else self.order)[chosen]
        )

    def split(self, *sizes: int) -> list["View"]:
        if sum(sizes) != self.shape[0] or min(sizes) < 1:
            raise ValueError(f"{self.stored.name} has {self.shape[0]} rows, not {sum(sizes)}")
        return [self.rows(range(*edges)) for edges in pairwise(accumulate(sizes, initial=0))]

    def data(self) -> np.ndarray:
        """[rows, bytes]."""
        count = self.shape[0] if self.order is None else int(self.order.max()) + 1
        data = self.stored.read(prod(self.shape[1:]), range(self.first, self.first + count))
        return data if self.order is None else data[self.order]

    def values(self) -> torch.Tensor:
        data, kind = self.data(), self.stored.type
        if kind.name in FLOATS:
            values = torch.from_numpy(data).flatten().view(FLOATS[kind.name]).view(self.shape)
        else:
            values = torch.from_numpy(dequantize(data, kind)).view(self.shape)
        if self.heads is not None:
            values = values.unflatten(1, (len(self.heads), -1))[:, self.heads].flatten(1)
        return self.change(values.float()) if self.change else values


@dataclass(frozen=True)
class Expansion:
    """MLA's `kv_b_proj`, which the converter divides into each head's keys, transposed, and its values."""

    keys: View
    others: View

    @property
    def stored(self) -> Stored:
        return self.keys.stored

    @property
    def shape(self) -> tuple[int, ...]:
        (num_heads, rank, key_size), (_, value_size, _) = self.keys.shape, self.others.shape
        return num_heads * (key_size + value_size), rank

    def values(self) -> torch.Tensor:
        return torch.cat((self.keys.values().mT.float(), self.others.values().float()), 1).flatten(0, 1)


def original_tensors(header: Header, config: Config) -> dict[str, View | Expansion]:
    """By transformers' names. A tensor that no table knows keeps its own, and is then refused as unused."""
    model_type, architecture = config["model_type"], header.metadata["general.architecture"]
    names_in = cache(lambda index: layer_names(model_type, index, config["num_hidden_layers"]))
    found: dict[str, View | Expansion] = {}
    for name, stored in header.tensors.items():
        view = View(stored, stored.shape)
        if (match := _LAYER.fullmatch(name)) is None:
            if not name.startswith(("rope_freqs.", "rope_factors_")):  # those are in the config
                found[_renamed(name, outer_names(model_type))] = _unshifted(view, name, config)
            continue
        layer, index, module, kind = match.groups()
        names = names_in(int(index))
        if module in ("attn_k_b", "attn_v_b"):
            keys, values = (header.tensors[f"{layer}attn_{part}_b.weight"] for part in "kv")
            if len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2]:
                raise ValueError(f"the shapes of {keys.name} and {values.name} do not fit each other")
            expansion = Expansion(View(keys, keys.shape), View(values, values.shape))
            found[_renamed(f"{layer}attn_kv_b.weight", names)] = expansion
            continue
        is_recurrent = "linear_num_key_heads" in config and f"{layer}ssm_a" in header.tensors
        for expert, one in enumerate(_experts(view) if module.endswith("_exps") else [view]):
            for part, piece in _divided(one, module, config, is_recurrent):
                piece = _restored(piece, part, kind, config, architecture, is_recurrent)
                found[_renamed(layer + part + kind, names).replace("{}", str(expert))] = piece
    return found


def _renamed(name: str, names: dict[str, str]) -> str:
    module, _, kind = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{kind}" if module in names else name)


def _experts(stack: View) -> Iterator[View]:
    count, width, *rest = stack.shape
    return (View(stack.stored, (width, *rest), expert * width) for expert in range(count))


def _divided(view: View, module: str, config: Config, is_recurrent: bool) -> list[tuple[str, View]]:
    """The projections that the converter joined, under their own names in GGUF."""
    if module == "ffn_gate_up_exps":
        return list(zip(("ffn_gate_exps", "ffn_up_exps"), view.split(*[view.shape[0] // 2] * 2), strict=True))
    if module == "attn_qkv" and not is_recurrent and config["model_type"] != "phi3":
        heads = config | config.get("per_layer_config", {}).get(int(view.stored.name.split(".")[1]), {})
        size = heads["num_key_value_heads"] * heads["head_dim"]
        return list(zip(("attn_q", "attn_k", "attn_v"), view.split(view.shape[0] - 2 * size, size, size), strict=True))
    if not is_recurrent:
        return [(module, view)]
    count, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, values = count * config["linear_key_head_dim"], heads * config["linear_value_head_dim"]
    if module in ("ssm_in", "ssm_ba"):  # Qwen3-Next's take turns, a key head at a time
        sizes = (keys, keys, values, values) if module == "ssm_in" else (heads, heads)
        turns = np.split(np.arange(view.shape[0]).reshape(count, -1), np.cumsum(sizes[:-1]) // count, 1)
        view = view.rows(np.concatenate([turn.ravel() for turn in turns]))
    if module in ("ssm_in", "attn_qkv_gate"):
        return list(zip(("attn_qkv", "attn_gate"), view.split(2 * keys + values, values), strict=True))
    if module in ("ssm_ba", "ssm_beta_alpha"):
        return list(zip(("ssm_beta", "ssm_alpha"), view.split(heads, heads), strict=True))
    return [(module, view)]


def _restored(view: View, module: str, kind: str, config: Config, architecture: str, is_recurrent: bool) -> View:
    if module in ("ssm_a", "ssm_d", "ssm_norm"):
        view = replace(view, shape=(prod(view.shape),), change=(lambda a: (-a).log()) if module == "ssm_a" else None)
    elif module in ("ssm_conv1d", "shortconv.conv") and kind == ".weight":
        view = replace(view, shape=(view.shape[0], 1, prod(view.shape[1:])))
    elif module == "ffn_gate_inp_shexp":
        view = replace(view, shape=(1, prod(view.shape)))
    elif module in ("attn_q", "attn_k") and architecture in _PAIRED:
        view = view.rows(np.arange(view.shape[0]).reshape(-1, config["head_dim"] // 2, 2).swapaxes(1, 2).ravel())
    if is_recurrent and architecture != "qwen3next":
        view = _grouped_by_key_head(view, module, config)
    return _unshifted(view, module + kind, config)


def _unshifted(view: View, name: str, config: Config) -> View:
    is_shifted = config["model_type"] in _ADDS_ONE and name.endswith("norm.weight") and name != "ssm_norm.weight"
    return replace(view, change=lambda weight: weight - 1) if is_shifted else view


def _grouped_by_key_head(view: View, module: str, config: Config) -> View:
    """The converter deals Qwen3.5's value heads out, so that head `h` reads key head `h % count`."""
    count, num_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if count == num_heads:
        return view
    heads = np.arange(num_heads).reshape(-1, count).T.ravel()
    if module == "ssm_out":
        return replace(view, heads=heads)
    if module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta", "attn_qkv", "attn_gate", "ssm_conv1d"):
        size = config["linear_value_head_dim"] if module in ("attn_qkv", "attn_gate", "ssm_conv1d") else 1
        others, values = np.split(np.arange(view.shape[0]), [view.shape[0] - num_heads * size])
        return view.rows(np.concatenate((others, values.reshape(num_heads, size)[heads].ravel())))
    return view
