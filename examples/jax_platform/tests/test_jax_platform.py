import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fuseplane_jax
from fuseplane import LLM, FuseplaneError, SamplingParams, StructuredOutputsParams
from fuseplane.testing import conformance

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEWEST_BUCKETS = {"jax": {"seq_buckets": [], "context_buckets": []}}
# Its copies have as many shapes as there are numbers of blocks.
LATE_COMPILER = """
from fuseplane.backend import AttentionBackend, hookimpl

@hookimpl
def fuseplane_attention_backends():
    import numpy as np
    from fuseplane_jax.attention import JaxCache

    class Cache(JaxCache):
        def copy_blocks(self, pairs):
            sources, targets = np.array(pairs).T
            self.arrays = [pages.at[targets].set(pages[sources]) for pages in self.arrays]

    return [AttentionBackend("late", Cache, priority=1, block_sizes=(128,))]
"""

test_kit_sample = conformance(platform="jax", only=["engine/compilations"], additional_config=FEWEST_BUCKETS)
# Each bucket takes a second to compile, so only these checks get several. Levels 1 and 3 change nothing here.
BUCKETED, SEVERAL_BUCKETS = ["engine/compilations", "engine/preemption/swap"], {"jax": {"context_buckets": [128]}}
test_buckets = pytest.mark.slow(conformance(platform="jax", only=BUCKETED, additional_config=SEVERAL_BUCKETS))
test_kit = pytest.mark.slow(
    conformance(platform="jax", skip=[*BUCKETED, "level/[13]"], additional_config=FEWEST_BUCKETS)
)


@pytest.fixture(scope="module", autouse=True)
def compile_cache(tmp_path_factory):
    """The kit's processes start many engines for the same few models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("xla")))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield


@pytest.mark.slow
def test_the_kit_catches_a_late_compilation(tmp_path):
    (tmp_path / "late.py").write_text(LATE_COMPILER)
    (metadata := tmp_path / "late-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: late\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[fuseplane.backends]\nlate = late\n")
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    words = "check", "--platform=jax", "--only=engine/compilations", "--additional-config", json.dumps(FEWEST_BUCKETS)
    options = {"env": os.environ | {"PYTHONPATH": path}, "cwd": tmp_path, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", "fuseplane", *words], **options)
    assert done.returncode == 1
    assert "after start-up, its compiler ran" in done.stdout
    assert "for forks, which copy blocks" in done.stdout


def answers(llm):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    requests = {
        "The capital of France is": {"temperature": 0, "logprobs": 2, "prompt_logprobs": 0},
        "one two three four " * 33: {"temperature": 0},  # in chunks, and past its first block
        "Once upon a time": {"seed": 1, "n": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
        "no no no no no": {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {30: 2}},
        "The capital of Italy, as JSON:": {"seed": 2, "structured_outputs": StructuredOutputsParams(json=schema)},
    }
    outputs = llm.generate([*requests], [SamplingParams(max_tokens=8, **one) for one in requests.values()])
    rows = [*outputs[0].prompt_logprobs[1:], *outputs[0].outputs[0].logprobs]
    texts = [one.text for output in outputs for one in output.outputs]
    return texts, [one.logprob for row in rows for one in row.values()]


@pytest.mark.slow
def test_smollm2_answers_as_on_the_cpu_backend(monkeypatch):
    from fuseplane_jax.runtime import JaxRuntime

    settings = {"dtype": "float32", "max_model_len": 256, "num_gpu_blocks_override": 32}
    with LLM(MODEL, platform="cpu", **settings) as llm:
        expected_texts, expected_scores = answers(llm)
    with LLM(MODEL, platform="jax", additional_config=FEWEST_BUCKETS, **settings) as llm:
        runtime, to_tensor, fetched = llm.engine.local.runner.runtime, JaxRuntime.to_tensor, []
        at_start, (first_cache, *_) = runtime.num_compilations(), llm.engine.local.runner.cache.arrays
        texts, scores = answers(llm)
        assert texts[0].startswith(" Paris")
        assert texts == expected_texts
        assert scores == pytest.approx(expected_scores, abs=1e-3)
        assert first_cache.is_deleted(), "the cache is donated"

        def interrupt(self, array):
            llm.engine.local.runner.cache.arrays[0].delete()  # as if the step had taken it, and not returned
            raise KeyboardInterrupt

        monkeypatch.setattr(JaxRuntime, "to_tensor", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("Hello")
        monkeypatch.setattr(
            JaxRuntime, "to_tensor", lambda self, array: fetched.append(array) or to_tensor(self, array)
        )
        (output,) = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=8))
        assert output.outputs[0].text == texts[0]
        assert [(one.ndim, one.dtype) for one in fetched] == [(1, "int32")] * 8, "only tokens become tensors"
        assert runtime.num_compilations() == at_start


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"block_size": 16}, "choose 128, 256, 512 or 1024"),
        ({"quantization": "int8"}, "linear .jax_linear: it takes no quantised weights"),
        ({"kv_cache_dtype": "fp8"}, "neither an FP8 cache"),
    ],
)
def test_what_it_cannot_run_is_refused(settings, cause):
    with pytest.raises(FuseplaneError, match=cause):
        LLM(MODEL, platform="jax", **settings)


def test_it_is_short():
    assert sum(file.read_text().count("\n") for file in Path(fuseplane_jax.__file__).parent.glob("*.py")) < 500
