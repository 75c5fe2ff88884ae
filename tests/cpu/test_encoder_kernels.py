import pytest

from support.encoder_kernels import assert_activations_are_right, assert_attention_is_right, assert_pooling_is_right


@pytest.mark.parametrize("head_size", [5, 32, 72])
def test_attention(kernels, dtype, head_size):
    assert_attention_is_right(kernels, dtype, head_size, [1, 131, 3, 18, 128, 7])


def test_activations(kernels, dtype):
    assert_activations_are_right(kernels, dtype)


@pytest.mark.parametrize("mode", ["first", "mean", "max"])
def test_pooling(kernels, dtype, mode):
    assert_pooling_is_right(kernels, dtype, mode)
