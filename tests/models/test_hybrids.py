"""The hybrid families in the forms in which they are published, and their plans."""

import json
import re
from fnmatch import fnmatch

import pytest
import torch
from parallel.conftest import forked_workers  # noqa: F401
from safetensors.torch import load_file, save_file

from fuseplane.backend import WeightScheme
from fuseplane.config import EngineSettings
from fuseplane.errors import CheckpointError, SettingsError
from fuseplane.explain.report import explain
from fuseplane.loading.online import quantize_weight
from fuseplane.models import MODEL_TYPES
from fuseplane.ops import dequantize_weight
from support.families import family_config
from support.logits import SMALL, assert_logits_close, engine_logits, random_ids, transformers_logits
from support.models import edit_json, lively_model, save_model
from support.plans import SCHEMES, passes, report_of, sites_of

IDS = random_ids(21)
# Two ranks can divide each projection's inputs at a block of 128. Keys and Mamba's groups begin inside such blocks.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 3, "shared_expert_intermediate_size": 256}
DELTA_NET = WIDE | {"num_hidden_layers": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 64}
MAMBA = WIDE | {"mamba_num_heads": 4, "mamba_head_dim": 64, "moe_intermediate_size": 256, "n_routed_experts": 8}
SIZES = {
    "qwen3_5": DELTA_NET | {"tie_word_embeddings": False},
    "qwen3_5_moe": DELTA_NET | EXPERTS,
    "qwen3_next": DELTA_NET | EXPERTS,
    "nemotron_h": MAMBA | {"moe_shared_expert_intermediate_size": 256},
    "nemotron_h_latent": MAMBA | {"moe_shared_expert_intermediate_size": 256, "moe_latent_size": 256},
    "lfm2_moe": WIDE | EXPERTS | {"hidden_size": 256},
}
NVFP4 = WeightScheme("nvfp4", 16, scale_dtype="bfloat16")
STORED = {"BLOCKS": WeightScheme("fp8", 128, 128), "FP8": WeightScheme("fp8", scale_rows=None)}
STORED |= {"NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
NEVER = re.compile(r"(embed\w+|\.gate|shared_expert_gate)$")


def quantize(tensors, plan):
    """`plan` gives algorithms by patterns of modules, and the first that matches holds.

    Returns the stored tensors, what they stand for, and each projection's algorithm.
    """
    stored, rounded, algorithms = dict(tensors), dict(tensors), {}
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.ndim != 2 or NEVER.search(module):
            continue
        algorithm = algorithms[module] = next((plan[pattern] for pattern in plan if fnmatch(module, pattern)), None)
        if algorithm is None:
            continue
        parts = quantize_weight(tensor, STORED[algorithm])
        stored[name], rounded[name] = parts.weight, dequantize_weight(parts, STORED[algorithm])
        if algorithm == "BLOCKS":
            stored[f"{name}_scale_inv"] = parts.scales[::128].clone()
        elif algorithm == "FP8":
            stored[f"{name}_scale"] = parts.scales[0, 0].clone()
        else:
            stored |= {f"{name}_scale": parts.scales, f"{name}_scale_2": torch.tensor(parts.global_scale)}
        if algorithm in ("FP8", "NVFP4"):
            stored[f"{module}.input_scale"] = torch.tensor(0.02)
    return stored, rounded, algorithms


def quantization_config(algorithms):
    kinds, plain = set(algorithms.values()) - {None}, [name for name, kind in algorithms.items() if kind is None]
    if kinds == {"BLOCKS"}:
        return SCHEMES["fp8_group"] | {"modules_to_not_convert": plain}
    if len(kinds) == 1:
        return {"quant_method": "modelopt", "quant_algo": kinds.pop(), "ignore": plain}
    layers = {
        re.sub(r"(?<=experts)\.\d.*", "", name): {"quant_algo": kind} for name, kind in algorithms.items() if kind
    }
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def publish(folder, family, plan):
    """Writes a model as its makers do, with a head for MTP. Returns transformers' logits for its rounded weights."""
    save_model(family_config(family, **SIZES[family]), folder, tokenizer=False)
    weights, raw = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    stored, rounded, algorithms = quantize(load_file(weights), plan)
    save_file(rounded, weights)
    expected = transformers_logits(folder, IDS)
    if family.startswith("qwen3_5"):
        stored, algorithms = (
            {re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): one for name, one in named.items()}
            for named in (stored, algorithms)
        )
        stored["model.visual.merger.norm.weight"] = torch.ones(4)
        name = raw.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        raw = {"architectures": [name], "model_type": family, "text_config": raw, "vision_config": {}}
    elif family.startswith("nemotron"):
        assert "backbone.norm_f.weight" in stored
        symbols = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        raw["hybrid_override_pattern"] = "".join(symbols[kind] for kind in raw.pop("layers_block_type"))
        raw["time_step_limit"] = [0.0, 1e308 if raw["moe_latent_size"] else torch.inf]
        raw["auto_map"] = {
            "AutoConfig": "absent.NemotronHConfig",
            "AutoModelForCausalLM": "absent.NemotronHForCausalLM",
        }
    save_file(stored | {"mtp.layers.0.norm.weight": torch.ones(4)}, weights)
    raw |= {"quantization_config": quantization_config(algorithms)} if plan else {}
    (folder / "config.json").write_text(json.dumps(raw))
    return expected


BLOCKS = {"lm_head": None, "*.in_proj_[ab]": None, "*.in_proj_ba": None, "*": "BLOCKS"}
MIXED = {"*.in_proj_[ab]": None, "*_attn.*": "FP8", "*": "W4A16_NVFP4"}
FORMS = {
    "qwen3_5 mixed": MIXED,
    "qwen3_5 blocks": BLOCKS,
    "qwen3_5_moe plain": {},
    "qwen3_5_moe mixed": MIXED,
    "qwen3_5_moe nvfp4": {"*.experts.*": "NVFP4"},
    "qwen3_next blocks": BLOCKS,
    "qwen3_next nvfp4": {"lm_head": None, "*": "NVFP4"},
    "nemotron_h blocks": BLOCKS,
    "nemotron_h nvfp4": {"lm_head": None, "*.[qkvo]_proj": None, "*.4.mixer.*": None, "*": "NVFP4"},
    "nemotron_h_latent fp8": {"lm_head": None, "*": "FP8"},
    "nemotron_h_latent mixed": {"lm_head": None, "*.experts.*": "NVFP4", "*.[qkvo]_proj": None, "*": "FP8"},
    "lfm2_moe blocks": BLOCKS,
}


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize(
    ("form", "num_ranks"),
    [
        ("qwen3_5 mixed", 1),
        pytest.param("qwen3_next blocks", 1, marks=pytest.mark.slow),
        *(pytest.param(form, 2, marks=pytest.mark.slow) for form in FORMS),
    ],
)
def test_a_published_form(make_llm, tmp_path, form, num_ranks):
    """The CPU's float32 kernels run weight-only, so they must give what the rounded weights give."""
    expected = publish(tmp_path, form.split()[0], FORMS[form])
    llm = make_llm(tmp_path, tensor_parallel_size=num_ranks, disabled_kernels="cpu_linear_int", **SMALL)
    assert_logits_close(engine_logits(llm, IDS, 3), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h", "lfm2_moe"])
def test_weights_named_and_stacked_as_transformers_holds_them(make_llm, tmp_path, family):
    folder = save_model(family_config(family), tmp_path)
    model = lively_model(family_config(family))
    save_file({name: one.clone() for name, one in model.state_dict().items()}, folder / "model.safetensors")
    assert_logits_close(engine_logits(make_llm(folder), IDS), transformers_logits(model, IDS))


def described(folder, family, scheme="16", **changes):
    config = family_config(family, **SIZES[family], dtype="bfloat16")
    config.architectures = [MODEL_TYPES[config.model_type]]
    config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=SCHEMES[scheme], **changes)
    return folder


@pytest.mark.parametrize(
    ("family", "platform", "flag", "count"),
    [
        ("qwen3_5", "cpu", "fuse_qk_norm_rope_kvcache", 1),
        ("qwen3_next", "rocm_gfx950", "fuse_qk_norm_rope_kvcache", 1),
        ("qwen3_5_moe", "cuda_sm100", "enable_qk_norm_rope_fusion", 1),
        ("lfm2_moe", "cuda_sm100", "enable_qk_norm_rope_fusion", 1),
        ("qwen3_5", "cuda_sm100", "fuse_norm_quant", 4),
        ("qwen3_5_moe", "cuda_sm100", "fuse_act_quant", 2),
        ("nemotron_h", "cuda_sm100", "fuse_attn_quant", 1),
        ("nemotron_h_latent", "cuda_sm100", "fuse_allreduce_rms", 4),
        ("qwen3_next", "cuda_sm90", "fuse_allreduce_rms", 5),
        ("nemotron_h_latent", "cuda_sm90", "enable_sp", 4),
    ],
)
def test_a_fusion_fires_at_every_site(tmp_path, family, platform, flag, count):
    model = described(tmp_path, family, "fp8_static" if flag.endswith("quant") else "16")
    settings = {
        "fuse_allreduce_rms": {"tensor_parallel_size": 2},
        "enable_sp": {"tensor_parallel_size": 2, **passes("enable_sp", sp_min_token_num=1)},
        "fuse_attn_quant": {"kv_cache_dtype": "fp8"},
    }
    report = report_of(model, platform, **passes(flag) | settings.get(flag, {}))
    assert [site["outcome"] for site in sites_of(report, flag)] == ["fused"] * count


@pytest.mark.parametrize("platform", ["cuda_sm100", "rocm_gfx950"])
def test_vendors_decline_experts_without_a_gate(tmp_path, platform):
    _, plan = explain(EngineSettings(model=described(tmp_path, "nemotron_h"), platform=platform))
    up, down = (plan.selector.linear(weight) for weight in plan.linear_weights if weight.num_experts)
    for choice in (up, down):
        assert choice.chosen.name == "triton_experts"
        assert "it is set up for SwiGLU experts, not relu_squared" in choice.passed_over.values()


def test_more_ranks_than_mamba_has_groups_are_refused(tmp_path):
    with pytest.raises(SettingsError, match=r"2 groups of Mamba heads are too few\); .*, or choose from 1, 2$"):
        report_of(described(tmp_path, "nemotron_h"), "cpu", tensor_parallel_size=4)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_5", {"linear_num_key_heads": 3}, "does not divide linear_num_value_heads"),
        ("qwen3_5", {"layer_types": ["linear_attention"]}, "list every layer"),
        ("nemotron_h", {"n_groups": 3}, "does not divide mamba_num_heads"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, "hybrid_override_pattern is not"),
        ("nemotron_h", {"layers_block_type": []}, "not a list of layers"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act='gelu'"),
    ],
)
def test_an_impossible_configuration_is_named(tmp_path, family, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        report_of(described(tmp_path, family, **changes), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h_latent"])
def test_float16_is_as_close_as_in_transformers(make_llm, tmp_path, family):
    """By the median row, since a near tie between experts may fall the other way."""
    folder = save_model(family_config(family), tmp_path)
    expected = transformers_logits(folder, IDS)
    both = engine_logits(make_llm(folder, dtype="float16"), IDS, 5), transformers_logits(folder, IDS, torch.float16)
    ours, theirs = ((logits - expected).abs().amax(1).median() for logits in both)
    assert ours < 1.5 * theirs
