"""GGUF files written with the gguf package, which also says what their quantised blocks stand for."""

import zlib

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from fuseplane.loading.gguf.blocks import TYPES

# Where a block has its float16 factors, and a size for them that gives weights of about 0.05.
_FACTORS = {"Q8_0": (0, 1, 7e-4), "Q4_0": (0, 1, 1e-2), "Q4_1": (0, 2, 6e-3), "Q5_0": (0, 1, 5e-3)}
_FACTORS |= {"Q5_1": (0, 2, 3e-3), "Q4_K": (0, 2, 2e-4), "Q5_K": (0, 2, 1e-4), "Q6_K": (208, 1, 4e-5)}
_FACTORS |= {"IQ4_NL": (0, 1, 7e-4), "IQ4_XS": (0, 1, 4e-5)}


def random_blocks(kind, shape, seed=0):
    """[..., bytes] of a quantised type. Every bit is random, but for the sizes of the scales."""
    generator, (values, size) = np.random.default_rng(seed), GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = generator.integers(256, size=(np.prod(shape) // values, size), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = generator.integers(120, 123, len(blocks))
    else:
        start, count, typical = _FACTORS[kind]
        factors = generator.choice([-1, 1], (len(blocks), count)) * generator.uniform(0.5, 1, (len(blocks), count))
        blocks[:, start : start + 2 * count] = (factors * typical).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


class Gguf:
    """A file's contents, to be changed and saved. A tensor is its data, and its type's name."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.metadata = {key: one.contents() for key, one in reader.fields.items() if not key.startswith("GGUF.")}
        self.tensors = {one.name: (np.array(one.data), one.tensor_type.name) for one in reader.tensors}
        self._types = {key: one.types for key, one in reader.fields.items()}

    def widened(self, size):
        """The tiny Mixtral, with new weights, two experts, no padding, and this for its hidden and inner sizes."""
        self.metadata["llama.vocab_size"] = num_tokens = len(self.metadata["tokenizer.ggml.tokens"])
        sizes = {64: size, 32: size // 2, 6: 2, 384: num_tokens}
        self.metadata |= {"llama.embedding_length": size, "llama.feed_forward_length": size, "llama.expert_count": 2}
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            self.metadata.pop(f"llama.{key}", None)
        generator = np.random.default_rng(0)
        for name, (data, _) in self.tensors.items():
            shape = (2, size, size) if "_exps" in name else [sizes.get(one, one) for one in data.shape]
            self.tensors[name] = (generator.normal(data.ndim == 1, 0.05, shape).astype(np.float32), "F32")
        return self

    def quantized(self, kind_of):
        """`kind_of` takes a matrix's name, and gives its type. The package cannot round to all, so some are random."""
        for name, (data, _) in self.tensors.items():
            kind = data.ndim > 1 and name.endswith(".weight") and data.shape[-1] % 32 == 0 and kind_of(name)
            if kind and ("_K" in kind or "IQ" in kind):
                self.tensors[name] = random_blocks(kind, data.shape, zlib.crc32(name.encode())), kind
            elif kind:
                self.tensors[name] = gguf.quantize(data, GGMLQuantizationType[kind]), kind
        return self

    def dequantized(self):
        self.tensors = {
            name: (gguf.dequantize(data, GGMLQuantizationType[kind]), "F32")
            for name, (data, kind) in self.tensors.items()
        }
        return self

    def save(self, path, **options):
        """Returns the path of the file, or of its first part."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.metadata["general.architecture"], **options)
        for key, value in self.metadata.items():
            types = self._types.get(key) if not isinstance(value, str) else None
            if key != "general.architecture":
                writer.add_key_value(key, value, *types or [gguf.GGUFValueType.get_type(value)])
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def k_mix(name):
    """As in Q4_K_M, where neighbouring projections differ, and with every other type somewhere."""
    others = [kind for kind in TYPES if kind not in ("Q4_K", "Q6_K")]
    layers = {"blk.0.attn_output": 0, "blk.0.ffn_gate": 1, "blk.0.ffn_up": 1, "blk.1.attn_q": 2, "blk.1.attn_k": 3}
    layers |= {"blk.1.attn_v": 4, "blk.1.attn_output": 5, "blk.1.ffn_gate": 6, "blk.1.ffn_up": 6}
    layers |= {"blk.1.ffn_down": 7, "output": 8}
    module = name.removesuffix(".weight").removesuffix("_exps")
    if module in layers:
        return others[layers[module]]
    return "Q6_K" if module.endswith(("attn_v", "token_embd")) else "Q4_K"
