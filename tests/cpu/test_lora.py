"""The LoRA kernel against its reference."""

import pytest

from support.adapters import assert_lora_kernel_is_right


@pytest.mark.parametrize("first_id", [None, 6])
def test_each_row_gets_its_own_adapter(kernels, dtype, first_id):
    assert_lora_kernel_is_right(kernels, dtype, first_id)
