"""Expert parallelism: each rank has whole experts, and ignores a token's other choices."""

import pytest

from fuseplane.backend import Axis, Placement
from fuseplane.config import EngineSettings
from fuseplane.errors import SettingsError
from fuseplane.explain.fit import Deployment
from support.emulation import assert_layers_match
from support.families import FAMILIES, family_config
from support.logits import assert_logits_close, engine_logits, random_ids
from support.models import save_model
from support.plans import ON_RANDOM_WEIGHTS, report_of, write_config

pytestmark = pytest.mark.usefixtures("forked_workers")
WHOLE_EXPERTS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
MIXTURES = [family for family, (_, sizes) in FAMILIES.items() if any("experts" in name for name in sizes)]
SIZES = {"num_attention_heads": 8, "first_k_dense_replace": 1, "n_routed_experts": 5, "n_shared_experts": 2}
ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}


def compare(make_llm, model, **settings):
    one, several = (make_llm(model, **settings | layout) for layout in ({}, WHOLE_EXPERTS))
    expected = engine_logits(one, random_ids(23), 3)
    assert expected.std() > 0.01
    assert_logits_close(engine_logits(several, random_ids(23), 3), expected)


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=() if family == "gpt_oss" else pytest.mark.slow) for family in MIXTURES]
)
def test_every_family(make_llm, tmp_path, family):
    compare(make_llm, save_model(family_config(family), tmp_path), max_num_batched_tokens=9)


def quantised(folder, scheme, **changes):
    """The model, and the setting that quantises it as it loads."""
    changes = SIZES | {"dtype": "float32"} | changes
    changes |= {"quantization_config": ACT_ORDER} if scheme == "act_order" else {}
    is_online = scheme in ("int4", "int8", "fp8")
    model = write_config(folder, "DeepseekV3", "16" if is_online or scheme == "act_order" else scheme, **changes)
    return model, {"quantization": scheme if is_online else None}


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", ["fp8_static", "fp8_token", "fp8_group", "nvfp4", "int4", "int8", "fp8", "act_order"]
)
def test_every_scheme(make_llm, tmp_path, scheme):
    model, settings = quantised(tmp_path, scheme)
    compare(make_llm, model, **settings, **ON_RANDOM_WEIGHTS)


@pytest.mark.slow
@pytest.mark.job("cuda_sm90")
@pytest.mark.parametrize("scheme", ["16", "fp8_static", "fp8_group", "nvfp4", "int4", "act_order"])
def test_tritons_kernels_skip_the_experts_on_either_side(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(Placement, "of", lambda _: Placement(expert=Axis(1, 3)))
    model, settings = quantised(tmp_path, scheme, num_hidden_layers=1, first_k_dense_replace=0, dtype="float16")
    assert "triton_experts" in assert_layers_match(model, "cuda_sm90", **settings)


def test_the_experts_are_divided_unevenly_and_whole(tmp_path):
    model = write_config(tmp_path, "DeepseekV3", **SIZES)
    deployment = Deployment.of(EngineSettings(model=str(model), platform="cpu", **WHOLE_EXPERTS))
    downs = [[one for one in deployment.plan(rank).linear_weights if one.num_experts][-1] for rank in (0, 1)]
    assert [[name.split(".")[-2] for name, _ in down.modules()] for down in downs] == [[*"012"], [*"34"]]
    assert {down.in_features for down in downs} == {128}


@pytest.mark.parametrize(("platform", "vendor"), [("cuda_sm100", "flashinfer_experts"), ("rocm", "aiter_experts")])
def test_kernels_that_cannot_skip_experts_decline(tmp_path, platform, vendor):
    model = write_config(tmp_path, "DeepseekV3", "fp8_group", **SIZES | {"moe_intermediate_size": 256})

    def kernel(**settings):
        return next(
            one["kernel"] for one in report_of(model, platform, **settings)["kernels"] if one["op"] == "experts"
        )

    assert (kernel(), kernel(**WHOLE_EXPERTS)) == (vendor, "triton_experts")


def test_a_layout_that_cannot_work_is_refused_with_those_that_can(tmp_path):
    model, _ = quantised(tmp_path / "act_order", "act_order")
    others = "use tensor_parallel_size=1 with pipeline_parallel_size=2, or choose from 1$"
    with pytest.raises(SettingsError, match=f"act-order.*; set enable_expert_parallel, or {others}"):
        report_of(model, "cpu", tensor_parallel_size=2)
    model = write_config(tmp_path, "DeepseekV3", **SIZES)
    with pytest.raises(SettingsError, match=r"5 experts are too few.*leave out enable_expert_parallel.*4, 5$"):
        report_of(model, "cpu", tensor_parallel_size=8, enable_expert_parallel=True)
