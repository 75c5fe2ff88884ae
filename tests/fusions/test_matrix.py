"""Each cell and each dash of the support matrix. The expected matrix is written here, not read from the backends."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from fuseplane.graph import op_nodes
from support.plans import COLLECTIVE_CELLS, NUM_LAYERS, PLATFORMS, emulated, passes, report_of, sites_of, write_config

S, T, G, N, H = "fp8_static", "fp8_token", "fp8_group", "nvfp4", "16"
# By flag and prefix: the family that has the sites, their number in a layer, and SM100, SM90, SM89, SM80 and ROCm.
ROWS = {
    ("fuse_attn_quant", ""): ("Llama", 1, [S, N], [S], [S], [], [S]),
    ("fuse_attn_quant", "mla_"): ("DeepseekV3", 1, [S, G, N], [S, G], [S, G], [], [S]),
    ("fuse_rope_kvcache", ""): ("Llama", 1, [H], [H], [H], [H], [H]),
    ("enable_qk_norm_rope_fusion", ""): ("Qwen3", 1, [H], [H], [H], [H], []),
    ("fuse_qk_norm_rope_kvcache", ""): ("Qwen3", 1, [H], [H], [H], [H], [H]),
    ("fuse_rope_kvcache_cat_mla", ""): ("DeepseekV3", 1, [H], [H], [H], [H], [H]),
    ("fuse_norm_quant", ""): ("Llama", 2, [S, T, G], [S, T, G], [S, T, G], [], [S, T, G]),
    ("fuse_act_quant", ""): ("Llama", 1, [S, N], [S, G], [S, G], [], [G]),
    ("fuse_act_padding", ""): ("GptOss", 1, [H], [H], [H], [H], [H]),
    ("fuse_mla_dual_rms_norm", ""): ("DeepseekV3", 1, [H], [H], [H], [H], [H]),
}
# Dashes of the spec that our own kernels fill on NVIDIA, where only -O3 turns them on.
EXTRA = ("fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache", "fuse_rope_kvcache_cat_mla", "fuse_act_padding")
EXTRA += ("fuse_mla_dual_rms_norm",)
CELLS, DASHES = [], []
for (flag, prefix), (_, _, *columns) in ROWS.items():
    for platform, variants in zip(PLATFORMS, [*columns, columns[-1]], strict=True):
        for variant in (S, T, G, N) if flag.endswith("_quant") else (H,):
            (CELLS if variant in variants else DASHES).append((flag, prefix, variant, platform))


def is_extra(flag, platform):
    return flag in EXTRA and platform.startswith("cuda")


def as_vendors_want(flag, prefix, platform):
    """The changes to the model, and the settings, without which the cell's first kernel would decline."""
    if (flag, prefix, platform) == ("fuse_attn_quant", "", "cuda_sm100"):
        return {"head_dim": 64}, {"kv_cache_dtype": "fp8"}
    if prefix and platform.startswith("rocm"):
        return {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 8}, {}
    return {"head_dim": 64} if flag == "fuse_qk_norm_rope_kvcache" else {}, {}


def sampled(*case):
    """The sample leaves out float16, and the platforms whose rewrites a sibling has too."""
    repeats = {"float16", "cuda_sm89", "cuda_sm80", "rocm_gfx950"}.intersection(case)
    return pytest.param(*case, marks=pytest.mark.slow if repeats else ())


def with_dtypes(cells):
    for cell in cells:
        yield sampled(*cell, "bfloat16")
        if cell[2] == H and cell[0] != "fuse_mla_dual_rms_norm" and not is_extra(cell[0], cell[3]):
            yield sampled(*cell, "float16")


@pytest.fixture(scope="module")
def listed():
    from fuseplane.cli.matrix import support_matrix

    return {(one.fusion, one.variant, one.platform): one.kernel for one in support_matrix()[1]}


@pytest.mark.parametrize(("flag", "prefix", "variant", "platform", "dtype"), list(with_dtypes(CELLS)))
def test_a_cell_fuses_every_site_and_changes_no_bit(flag, prefix, variant, platform, dtype, listed, make_llm, tmp_path):
    family, per_layer, *_ = ROWS[flag, prefix]
    changes, settings = as_vendors_want(flag, prefix, platform)
    model = write_config(tmp_path, family, variant, dtype=dtype, **changes)
    engine, logits = emulated(make_llm, model, platform, **passes(flag), **settings)
    first = engine.core.plan.ranges[0]
    sites = [site for site in first.sites if site.fusion == flag]
    assert [site.outcome for site in sites] == ["fused"] * per_layer * NUM_LAYERS
    assert sum(flag in node.meta.get("fusions", ()) for node, _ in op_nodes(first.graph)) == len(sites)
    if dtype == "bfloat16":
        assert {site.kernel for site in sites} == {listed[flag, prefix + variant, platform]}

    plain, expected = emulated(make_llm, model, platform, optimization_level=0, **settings)
    assert not any(op.is_fused for _, op in op_nodes(plain.core.plan.graph))
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(("flag", "prefix", "variant", "platform"), [sampled(*one) for one in DASHES])
def test_a_dash_fuses_nothing_and_says_why(flag, prefix, variant, platform, tmp_path):
    family, per_layer, *_ = ROWS[flag, prefix]
    model = write_config(tmp_path, family, variant)
    for asked in ({}, passes(flag)):
        report = report_of(model, platform, optimization_level=3, **asked)
        sites = sites_of(report, flag)
        assert len(sites) == per_layer * NUM_LAYERS
        (summary,) = (one for one in report["fusions"] if one["fusion"] == flag)
        for reason in (summary["reason"], *(site["reason"] for site in sites)):
            assert re.search(r"no cell|and not for|weight-only", reason)
        assert all(site["outcome"] == "declined" for site in sites)
        assert any(flag in warning for warning in report["warnings"]) == bool(asked)


def test_the_command_lists_exactly_these_cells(command):
    entries = json.loads(command("matrix", "--json").out)
    found = [(one["fusion"], one["variant"], one["platform"]) for one in entries if one["platform"] in PLATFORMS]
    on_one_device = [(flag, prefix + variant, platform) for flag, prefix, variant, platform in CELLS]
    beyond_the_spec = [("fuse_add_rms_norm", H, platform) for platform in PLATFORMS]
    assert sorted(found) == sorted(on_one_device + COLLECTIVE_CELLS + beyond_the_spec)
    assert all(one["kernel"] for one in entries)
    assert {one["platform"] for one in json.loads(command("matrix", "--json", "--platform", "rocm").out)} == {
        "rocm_gfx942",
        "rocm_gfx950",
    }


def test_no_cell_on_a_gpu_is_only_planned(command):
    entries = [one for one in json.loads(command("matrix", "--json").out) if one["platform"] in PLATFORMS]
    assert len(entries) >= len(CELLS) + len(COLLECTIVE_CELLS)
    planned = {one["kernel"] for one in entries if one["evidence"] == "planned"}
    assert not planned, "after a change to these kernels' code, record their evidence again as docs/checking.md says"


@pytest.mark.parametrize("flag", EXTRA)
def test_the_default_level_turns_on_no_extra_cell(flag, tmp_path):
    model = write_config(tmp_path, ROWS[flag, ""][0], hidden_size=2880)
    for platform in PLATFORMS:
        fused = sites_of(report_of(model, platform), flag, "fused")
        assert bool(fused) != is_extra(flag, platform)


def overview(command):
    """For each fusion that a GPU has, the weakest evidence among its variants."""
    entries, grades = (
        json.loads(command("matrix", "--json").out),
        ["planned", "bound", "interpreted", "compiled", "ran"],
    )
    platforms = ["cpu", *PLATFORMS]
    rows = [["fusion", *(platform.split("_")[-1] for platform in platforms)], ["---"] * (len(platforms) + 1)]
    for flag in sorted({one["fusion"] for one in entries if one["platform"] in PLATFORMS}):
        own = [one for one in entries if one["fusion"] == flag]
        found = ([one["evidence"] for one in own if one["platform"] == platform] for platform in platforms)
        rows.append([f"`{flag}`", *(min(each, key=grades.index, default="-") for each in found)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_table_in_the_docs_is_current(command):
    page = Path(__file__).parents[2] / "docs" / "support.md"
    text, table = page.read_text(), overview(command)
    current, count = re.subn(
        r"(?s)(<!-- matrix -->\n).*?(<!-- end -->)", lambda found: found[1] + table + found[2], text
    )
    assert count == 1
    if os.environ.get("FUSEPLANE_UPDATE_DOCS"):
        page.write_text(text := current)
    assert text == current, "the table is stale; run this test with FUSEPLANE_UPDATE_DOCS=1"
