"""A fixture from AutoAWQ, with weights from its own dequantiser.

pip install transformers==4.57.3 accelerate datasets zstandard; pip install --no-deps autoawq==0.2.9
"""

import tempfile
from pathlib import Path

import transformers.activations
from common import CALIBRATION, dense_model, keep, saved, write
from safetensors.torch import load_file

# AutoAWQ imports this under the name that it once had.
transformers.activations.PytorchGELUTanh = transformers.activations.GELUTanh

from awq import AutoAWQForCausalLM  # noqa: E402
from awq.utils.packing_utils import dequantize_gemm  # noqa: E402


def make(name):
    model = AutoAWQForCausalLM.from_pretrained(str(saved(dense_model(intermediate_size=192))), device_map="cpu")
    recipe = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM", "modules_to_not_convert": ["k_pr"]}
    model.quantize(None, recipe, calib_data=CALIBRATION.tolist(), max_calib_seq_len=32)
    folder = Path(tempfile.mkdtemp())
    model.save_quantized(str(folder))
    stored = load_file(folder / "model.safetensors")
    weights = {
        key: dequantize_gemm(
            stored[f"{key}.qweight"], stored[f"{key}.qzeros"], stored[f"{key}.scales"].float(), 4, 32
        ).T
        for key in (key.removesuffix(".qweight") for key in stored if key.endswith(".qweight"))
    }
    keep(name, folder, weights, ("autoawq",))


if __name__ == "__main__":
    write({"awq": make})
