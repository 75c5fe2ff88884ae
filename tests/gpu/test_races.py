"""A sample of the kernels' tests on ttsem, which runs Triton's compiled IR and finds races between programs.

It does not find races between one program's warps, and does not run e4m3fnuz.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from fuseplane_gpu import triton_kernels
from support.vendors import with_vendor

HERE = Path(__file__).parent
# ttsem has no e4m3fnuz, and copies each launch's tensors whole.
SAMPLE = [
    "on_ttsem.py::test_a_planted_race_is_caught",
    "on_ttsem.py::test_a_counter_orders_only_what_it_should",
    "test_rowwise.py::test_add_and_norm[bfloat16]",
    "test_rowwise.py::test_dual_norm[bfloat16-sm90]",
    "test_rowwise.py::test_silu_and_quantize[bfloat16-sm90-fp8_group]",
    "test_activations.py::test_scale_by_expert",
    "test_activations.py::test_gated_rms_norm[bfloat16-True]",
    "test_recurrent.py::test_a_source_that_a_later_tile_or_chunk_overwrites",
    "test_attention.py::test_sinks",
    "test_attention.py::test_padding_is_not_stored_and_changes_nothing",
    "test_attention.py::test_rope_and_cache_write[bfloat16-12-True-False]",
    "test_attention.py::test_rope_concat_and_latent_write[bfloat16-True-False]",
    "test_attention.py::test_decode_merges_its_splits_in_the_same_launch[plain]",
    "test_sparse.py::test_a_padded_step_in_rounds_and_splits[sm90-settings0]",
    "test_sparse.py::test_layer_norm[bfloat16]",
    "test_latent.py::test_each_sequence_takes_its_form[bfloat16-mixed]",
    "test_linear.py::test_a_nan_stays_in_its_row_of_a_split_gemm",
    "test_linear.py::test_every_code_of_an_embedding_decodes_to_its_value",
    "test_linear.py::test_codes_on_both_sides[bfloat16-sm90-fp8 token]",
    "test_linear.py::test_experts[bfloat16-sm80-int4 act-order]",
    "test_linear.py::test_the_sort_by_expert_is_stable_over_several_tiles",
    "test_linear.py::test_head_linear[bfloat16]",
    "test_lora.py::test_each_row_gets_its_own_adapter[bfloat16-None]",
    "test_encoder.py::test_attention[bfloat16]",
    "test_encoder.py::test_activations[bfloat16]",
    "test_encoder.py::test_pooling[bfloat16-mean]",
    "test_sampling.py::test_bias_and_penalties_apply_in_every_part_of_a_row",
    "test_sampling.py::test_a_row_with_nan_gets_a_token_that_shows_it[67]",
    "test_sampling.py::test_masks[67]",
    "test_sampling.py::test_few_rows_give_the_same_tokens_in_narrower_programs",
    "test_sampling.py::test_route[leaders]",
    "test_transport.py::test_a_packet_makes_the_same_writes[roomy]",
    "test_transport.py::test_only_a_token_with_a_finite_logit_is_kept",
    "test_transport.py::test_pages_for_libraries",
]


@pytest.mark.slow
def test_no_kernel_has_a_race_between_its_programs():
    """In a process of its own, for ttsem replaces parts of `torch.cuda` and Triton's driver for good."""
    environment = with_vendor(HERE / "ttsem.txt", "--ignore-requires-python")
    chosen = "(bfloat16 or not float16) and not gfx and not (embedding and not int4)"
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "gpu.on_ttsem",
        "--full",
        "-k",
        chosen,
        *(f"{HERE}/{one}" for one in SAMPLE),
    ]
    result = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)
    sources = "".join(path.read_text() for path in Path(triton_kernels.__file__).parent.glob("device/*.py"))
    assert set(re.findall(r"def (\w+_kernel)\(", sources)) == set(
        re.findall("launched: (.*)", result.stdout)[0].split()
    )
