"""From a configuration to each module's scheme."""

import pytest

from fuseplane.backend import QuantScheme, WeightScheme
from fuseplane.errors import CheckpointError

FP8 = {"quant_method": "fp8"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
FLOAT8, INT4 = {"type": "float", "num_bits": 8}, {"num_bits": 4, "group_size": 128}
STATIC, TOKEN = QuantScheme("fp8", "static"), QuantScheme("fp8", "token")
ATTENTION = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
MLP = ["mlp.gate_proj", "mlp.up_proj"]
MODULES = [*ATTENTION, "self_attn.o_proj", *MLP, "mlp.down_proj"]


def compressed(weights=INT4, inputs=None, targets=("Linear",), more=None, **config):
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs} | (more or {})
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": {"a": group}} | config


IGNORING = {
    "autofp8": lambda names: FP8 | {"ignored_layers": names},
    "fp8": lambda names: FP8 | {"modules_to_not_convert": names},
    "awq": lambda names: AWQ | {"modules_to_not_convert": names},
    "gptq": lambda names: GPTQ | {"dynamic": {f"-:{name}": {} for name in names}},
    "modelopt": lambda names: MODELOPT | {"ignore": names},
    "modelopt-wildcard": lambda names: MODELOPT | {"exclude_modules": [f"*{name[5:]}*" for name in names]},
    "compressed-tensors": lambda names: compressed(ignore=names),
    "compressed-tensors-pattern": lambda names: compressed(ignore=[f"re:.*{name.split('.')[-1]}$" for name in names]),
}


@pytest.mark.parametrize("style", IGNORING)
@pytest.mark.parametrize(
    ("listed", "ignored"),
    [
        (ATTENTION, ATTENTION),
        (["self_attn.qkv_proj"], ATTENTION),
        (["mlp.gate_up_proj"], MLP),
        (["self_attn.v_proj", "mlp.up_proj"], ["self_attn.v_proj", "mlp.up_proj"]),
    ],
)
def test_ignore_lists_in_either_spelling(scheme_of, style, listed, ignored):
    config = IGNORING[style]([f"model.layers.1.{name}" for name in listed])
    assert [name for name in MODULES if scheme_of(config, name) is None] == ignored


@pytest.mark.parametrize(
    ("entry", "ignored"),
    [
        ("model.layers.1.mlp.gate", []),  # the router
        ("gate", []),
        ("model.layers.10", []),
        ("model.layers.1", MODULES),
        ("model.layers.1.", MODULES),
        ("model.layers.*.self_attn", MODULES[:4]),
        ("model.layers.*.mlp.gate", []),
        ("qkv_proj", ATTENTION),
        ("down_proj", ["mlp.down_proj"]),
    ],
)
def test_an_entry_stands_for_whole_parts_of_a_name(scheme_of, entry, ignored):
    assert [name for name in MODULES if scheme_of(FP8 | {"modules_to_not_convert": [entry]}, name) is None] == ignored


def test_patterns_keep_their_own_flags_and_groups(scheme_of):
    config = compressed(ignore=["re:(?i).*Q_PROJ", r"re:(x)y", r"re:.*(o)_pr\1j"])
    assert [name for name in MODULES if scheme_of(config, name) is None] == ["self_attn.q_proj", "self_attn.o_proj"]


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (FP8, WeightScheme("fp8", None, None, activations=TOKEN)),
        (FP8 | {"activation_scheme": "static"}, WeightScheme("fp8", None, None, activations=STATIC)),
        (
            FP8 | {"fmt": "e4m3", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
            WeightScheme("fp8", 128, 128, activations=QuantScheme("fp8", "group", 128, power_of_two=True)),
        ),
        (compressed(FLOAT8, FLOAT8 | {"dynamic": True}), WeightScheme("fp8", None, None, activations=TOKEN)),
        (compressed(FLOAT8 | {"strategy": "block", "block_structure": "64x128"}), WeightScheme("fp8", 128, 64)),
        (compressed({"group_size": -1}), WeightScheme("int8")),
        (compressed(INT4 | {"actorder": True}), WeightScheme("int4", 128, act_order=True)),
        (compressed(INT4 | {"actorder": "weight"}), WeightScheme("int4", 128)),
        (compressed(sparsity_config={"format": "dense", "sparsity_structure": "2:4"}), WeightScheme("int4", 128)),
        (compressed(targets=["re:.*qkv_proj"]), WeightScheme("int4", 128)),
        (compressed(targets=["re:.*mlp"]), None),
        (compressed(None, FLOAT8, targets=["LlamaAttention"]), None),
        (compressed(ignore=["Linear"]), None),
        (GPTQ | {"desc_act": True, "static_groups": True}, WeightScheme("int4", 128, scale_dtype="float16")),
        (GPTQ | {"desc_act": True, "group_size": -1}, WeightScheme("int4", scale_dtype="float16")),
        (GPTQ | {"desc_act": True, "group_size": 1024}, WeightScheme("int4", scale_dtype="float16")),
        (GPTQ | {"dynamic": {".*": {"bits": 8}, "-:.*q_proj": {}}}, None),
        (GPTQ | {"modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]}, None),
        (
            {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 64, "version": "GEMM"},
            WeightScheme("int4", 64, scale_dtype="float16", has_zeros=True),
        ),
        ({"quant_algo": "W4A16_NVFP4"}, WeightScheme("nvfp4", 16, scale_dtype="bfloat16")),
        ({"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}, None),
        ({"quant_method": "mxfp4"}, None),
    ],
)
def test_schemes(scheme_of, config, scheme):
    assert scheme_of(config) == scheme


@pytest.mark.parametrize(
    ("config", "has_head"),
    [
        (FP8, False),
        (AWQ, False),
        (GPTQ, False),
        (GPTQ | {"lm_head": True}, True),
        (MODELOPT, True),
        (compressed(), True),
    ],
)
def test_the_head_and_the_embedding(scheme_of, config, has_head):
    assert (scheme_of(config, "lm_head", role="head") is not None) == has_head
    assert scheme_of(config, "model.embed_tokens", role="embedding") is None


def test_modelopt_may_name_all_of_a_layers_experts(scheme_of):
    layers = {"model.layers.1.mlp.experts": {"quant_algo": "NVFP4"}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert scheme_of(config, "mlp.experts.7.up_proj", role="expert").element == "nvfp4"
    assert scheme_of(config, "mlp.shared_experts.up_proj") is None


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes.*awq, compressed-tensors"),
        ({"bits": 4}, "quant_method=None"),
        ("fp8", "not a JSON object"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"activation_scheme": "sometimes"}, "sometimes"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size"),
        (FP8 | {"scale_fmt": "e4m3"}, "scale_fmt"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"ignored_layers": "lm_head"}, "ignored_layers"),
        (FP8 | {"ignored_layers": ["*.gate"]}, r"\*\.gate.*not a regular expression"),
        (AWQ | {"bits": 3}, "bits=3"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"group_size": 16}, "group_size=16"),
        (GPTQ | {"bits": 3}, "bits=3"),
        (GPTQ | {"bits": None}, "bits is missing"),
        (GPTQ | {"group_size": 0}, "group_size=0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "bits=2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not a regular expression"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "group_size=32"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        (MODELOPT | {"kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo"),
        ({"quantization": "FP8"}, "quantization='FP8'"),
        (compressed({"num_bits": 3}), "num_bits=3"),
        (compressed({"type": "codebook"}), "codebook"),
        (compressed(INT4 | {"group_size": 16}), "group_size=16"),
        (compressed({"strategy": "group"}), "strategy=group"),
        (compressed(FLOAT8 | {"strategy": "block"}), "strategy=block"),
        (compressed(FLOAT8 | {"symmetric": False}), "symmetric=False"),
        (compressed({"type": "float", "num_bits": 4, "group_size": 32}), "num_bits=4, type=float"),
        (compressed(INT4, FLOAT8), "input_activations.*int4 weights"),
        (compressed({"num_bits": 8}, {"symmetric": False}), "input_activations.*symmetric=False"),
        (compressed(FLOAT8, FLOAT8 | {"group_size": 32, "dynamic": True}), "input_activations.*group_size=32"),
        (compressed(more={"output_activations": FLOAT8}), "output_activations"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(format="dense"), "format=dense"),
        (compressed(FLOAT8 | {"group_size": 32}, more={"format": "mxfp8-quantized"}), "mxfp8-quantized"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"R1": {"type": "hadamard"}}}), "transform_config"),
        (compressed(kv_cache_scheme={"type": "int", "num_bits": 8}), "kv_cache_scheme"),
        (compressed(ignore=["re:["]), "not a regular expression"),
        (compressed(config_groups={"W4A16": ["Linear"]}), "W4A16"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(scheme_of, tmp_path, config, named):
    with pytest.raises(CheckpointError, match=f"in {tmp_path}'s quantization_config, .*{named}"):
        scheme_of(config)


@pytest.mark.parametrize(
    ("config", "in_features", "size"),
    [
        (AWQ, 576, 128),
        (compressed(), 576, 128),
        (MODELOPT | {"quant_algo": "NVFP4"}, 72, 16),
        ({"quant_method": "mxfp4"}, 80, 32),
        (GPTQ, 132, 8),
    ],
)
def test_a_size_that_does_not_fit(scheme_of, config, in_features, size):
    with pytest.raises(CheckpointError, match=f"{size} does not divide the {in_features} inputs of .*0.up_proj"):
        scheme_of(config, "mlp.experts.0.up_proj", in_features, "expert")


def test_activations_without_weights(scheme_of):
    with pytest.raises(CheckpointError, match="q_proj but not its weight"):
        scheme_of(compressed(None, FLOAT8))


@pytest.mark.parametrize("config", [MODELOPT, compressed()])
def test_a_cache_scheme_may_be_given_by_name(scheme_of, config):
    assert scheme_of(config | {"kv_cache_scheme": "FP8"}) == scheme_of(config)
    with pytest.raises(CheckpointError, match="kv_cache_scheme"):
        scheme_of(config | {"kv_cache_scheme": "NVFP4"})
