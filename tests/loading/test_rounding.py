"""Rounding to uint schemes, natively and by the definition; and what `-q int4` chooses."""

from dataclasses import replace

import pytest
import torch

from fuseplane.backend import Projection, WeightScheme
from fuseplane.config import EngineSettings
from fuseplane.explain.fit import Deployment
from fuseplane.loading.feedback import ErrorFeedback
from fuseplane.loading.online import MIXED, OnlineFormat
from fuseplane.loading.rounding import peak_levels, quantize_weight
from fuseplane.ops import dequantize_weight
from fuseplane.plugins import Plugins
from fuseplane.testing.linear import SCHEMES
from fuseplane_cpu.library import runnable_isas
from fuseplane_cpu.rounding import NativeQuantizer
from support.logits import engine_logits, mean_kl, random_ids
from support.models import lively_model, llama_config

ONLINE = [
    OnlineFormat(MIXED).scheme(Projection(f"layers.0.{name}", 64, 1024, role))
    for name, role in (("up_proj", "linear"), ("o_proj", "linear"), ("lm_head", "head"))
]
PLAIN = OnlineFormat("w4a16").layer_scheme


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(tensors, scheme, dense, x=None):
    miss, dense = dequantize_weight(tensors, scheme) - dense, dense.float()
    return float(miss.square().sum() / dense.square().sum() if x is None else (x @ miss.T).square().sum())


def native(isa):
    quantizer = NativeQuantizer(replace(Plugins().choose_device("cpu", {}), architecture=isa))
    return lambda dense, scheme, columns: quantizer.round(dense, scheme, columns, peak_levels(scheme))


@pytest.mark.parametrize("scheme", [*ONLINE, *SCHEMES["uint4"], *SCHEMES["uint5"], *SCHEMES["uint6"]], ids=str)
def test_each_bit_quarters_the_error(scheme: WeightScheme):
    dense = normal(16, 512)
    step = 2 * 2.7 / 2**scheme.bits  # the largest of 64 is about 2.6
    assert error(quantize_weight(dense, scheme), scheme, dense) < step**2 / 12


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize(("scheme", "dtype"), [*zip(ONLINE, (torch.bfloat16, torch.half, torch.float), strict=True)])
def test_the_native_search_is_the_definition(isa, scheme, dtype):
    dense = normal(40, 19 * 32)  # no whole number of any build's blocks
    dense[1], dense[2, 32:64], dense[3, 5], dense[4] = 0, 0, 3000, dense[4] / 1000
    dense, columns = dense.to(dtype), normal(19 * 32).abs() + 0.25 if scheme.has_column_scales else None
    ours, truth = (one(dense, scheme, columns) for one in (native(isa), quantize_weight))
    values, expected = (dequantize_weight(one, scheme) for one in (ours, truth))
    assert (values != expected).float().mean() < 0.02  # two candidates may tie, to within rounding
    torch.testing.assert_close((values - dense).norm(dim=1), (expected - dense).norm(dim=1), rtol=0.02, atol=0)
    assert not values[1].any()
    assert values[3, 5] == pytest.approx(3000, rel=0.01)
    assert values[3, 32:].any()  # an outlier does not erase the rest of its row


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("isa", [None, *runnable_isas()])
def test_a_weight_that_is_not_finite_spoils_its_own_row(isa, value):
    dense = normal(4, 64)
    dense[2, 40] = value
    values = dequantize_weight((native(isa) if isa else quantize_weight)(dense, ONLINE[0], torch.ones(64)), ONLINE[0])
    assert values.isfinite().all(1).tolist() == [True, True, False, True]


@pytest.mark.parametrize("scheme", [*ONLINE[:2], PLAIN], ids=str)
def test_error_feedback_helps_on_inputs_that_it_has_not_seen(scheme):
    dense, mixing = normal(32, 160), normal(160, 160, seed=1) * torch.logspace(0, -2, 160)[:, None]
    sample, other = (normal(2048, 160, seed=2) @ mixing).split(1024)
    nearest = quantize_weight(dense, scheme)
    plain = error(nearest, scheme, dense, other)
    assert error(ErrorFeedback(sample).improve(dense, nearest, scheme), scheme, dense, other) < 0.4 * plain
    for poor in (sample[:1], sample * 0):  # as an expert may get
        assert error(ErrorFeedback(poor).improve(dense, nearest, scheme), scheme, dense, other) < 1.05 * plain


@pytest.mark.parametrize(
    ("platform", "name", "elements"),
    [
        ("cpu", "int4", {"uint4", "uint5", "int8"}),
        ("cpu", "w4a16", {"int4", "int8"}),
        ("cuda_sm90", "int4", {"int4", "int8"}),
        ("rocm", "int4", {"int4", "int8"}),
    ],
)
def test_int4_is_what_the_platforms_own_kernels_take(tiny_llama, platform, name, elements):
    plan = Deployment.of(
        EngineSettings(model=tiny_llama, platform=platform, quantization=name, dtype="bfloat16")
    ).plan()
    assert {weight.scheme.element for weight in plan.linear_weights} == elements
    assert "reference" not in {plan.linear_kernel(weight).name for weight in plan.linear_weights}


def test_column_scales_protect_large_inputs_with_small_weights(make_llm, tmp_path, monkeypatch):
    model = lively_model(llama_config(hidden_size=128))
    with torch.no_grad():  # the function stays the same
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            for norm in (layer.input_layernorm, layer.post_attention_layernorm):
                norm.weight[::16] *= 16
            for linear in (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj):
                linear.weight[:, ::16] /= 16
    model.save_pretrained(tmp_path)

    def logits(**settings):
        return engine_logits(make_llm(tmp_path, skip_tokenizer_init=True, **settings), random_ids(48))

    truth, scaled = logits(), logits(quantization=MIXED)
    monkeypatch.setattr("fuseplane.loading.online.column_energies", lambda dense: torch.ones(dense.shape[1]))
    assert mean_kl(scaled, truth) < 0.25 * mean_kl(logits(quantization=MIXED), truth)
