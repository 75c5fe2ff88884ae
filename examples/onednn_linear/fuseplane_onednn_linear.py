"""BF16 products through PyTorch's own oneDNN, for a CPU backend that was installed without a compiler."""

from fuseplane.backend import LinearKernel, PackedLinear, hookimpl

FUSEPLANE_INTERFACE = 1


@hookimpl
def fuseplane_linear_kernels(device):
    if device.platform != "cpu":
        return None
    import torch  # not above: every start imports this file

    class Merged(PackedLinear):
        def __init__(self, spec, parts, runtime):
            super().__init__(spec)
            weights, biases = zip(*((part.weight, part.bias) for part in parts), strict=True)
            self.tensors = [torch.cat(weights), torch.cat(biases)] if spec.has_bias else [torch.cat(weights)]

        def __call__(self, x, out_dtype):
            return torch.nn.functional.linear(*(tensor.to(out_dtype) for tensor in (x, *self.tensors)))

    def declines(weight):
        if weight.scheme or weight.dtype != torch.bfloat16 or weight.role != "linear":
            return "it takes a layer's unquantised bfloat16 weights"
        return None if torch.cpu.get_capabilities().get("avx512_bf16") else "this processor has no BF16 products"

    # Below the native kernels' 0, and like any kernel above the reference.
    return [LinearKernel("onednn_linear", Merged, declines, priority=-1)]
