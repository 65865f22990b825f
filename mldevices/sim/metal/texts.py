"""torch's own words on a Mac. A slow test holds each against the binary in its wheel for macOS."""

MAKES_FLOAT64 = (
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
    "Please use float32 instead."
)
GIVEN_FLOAT64 = (
    "Cannot convert a float64 Tensor to MPS as the MPS framework doesn't support float64. "
    "Please use float32 instead."
)
GIVEN_FLOAT8 = (
    "Trying to convert {} to the MPS backend but it does not have support for that dtype."
)
DIMENSIONS = "MPS supports tensors with dimensions <= {}, but got {}."

NO_KERNEL = (
    "The operator '{}' is not currently implemented for the MPS device. If you want this op to be "
    "considered for addition please comment on https://github.com/pytorch/pytorch/issues/141287 "
    "and mention use-case, that resulted in missing op as well as commit hash {}. As a temporary "
    "fix, you can set the environment variable `PYTORCH_ENABLE_MPS_FALLBACK=1` to use the CPU as a "
    "fallback for this op. WARNING: this will be slower than running natively on MPS."
)
FALLS_BACK = (
    "The operator '{}' is not currently supported on the MPS backend and will fall back to run on "
    "the CPU. This may have performance implications."
)
DISTRIBUTED = (
    "The distributed operator '{}' is not currently implemented for the MPS device. Please note, "
    "that distributed operators can not fall back to CPU"
)

HOST_IN_A_GRAPH = "Placeholder storage has not been allocated on MPS device!"
HOST_IN_A_KERNEL = "Passed CPU tensor to MPS op"
HOST_IN_LINEAR = "Tensor for argument {} is on {} but expected on mps"
HOST_INPUT_OF_CONVOLUTION = (
    "slow_conv2d_forward_mps: input(device='{}') and weight(device={}')  must be on the same device"
)
HOST_WEIGHT_OF_CONVOLUTION = "Input type ({}) and {} type ({}) should be the same"
HOST_IN_ELEMENTWISE = (
    "Expected all tensors to be on the same device, but found at least two devices, {} and {}!"
)
HOST_INDEXED = "indices should be either on {} or on the same device as the indexed tensor ({})"
HOST_GENERATOR = "Expected a '{}' device type for generator but found '{}'"
HOST_GENERATOR_OF_RANDPERM = "Expected a '{}' generator device but found '{}'"

POOL_OF_TWO_MINDS = (
    "Adaptive pool MPS: Input height and width must both be greater than, or equal to, or lesser "
    "than output height and width"
)
_NOT_DIVISIBLE = (
    " Non-divisible input sizes are not implemented on MPS device yet. For now, you can manually "
    "transfer tensor to cpu in this case. Please refer to "
    "[this issue](https://github.com/pytorch/pytorch/issues/96056)"
)
POOL_DOWN = "Adaptive pool MPS: input sizes must be divisible by output sizes." + _NOT_DIVISIBLE
POOL_UP = "Adaptive pool MPS: output sizes must be divisible by input sizes." + _NOT_DIVISIBLE
CONVOLUTION_OF_INTEGERS = "Convolution is supported only for Floating types"
CONVOLUTION_OF_HALVES = "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS"
LINEAR_OF_INTEGERS = "MPS device does not support linear for non-float inputs"
LSTM_WITH_PROJECTIONS = "LSTM with projections is not currently supported with MPS."
ATTENTION_WITH_DROPOUT = "scaled_dot_product_attention for MPS does not support dropout."
SOFTMAX_TO_FLOAT = "softmax with half to float conversion is not supported on MPS"
FFT_DIMENSIONS = "MPS FFT only supports transforming up to 4 dimensions, but got {}"
COMPLEX_CHOLESKY_INVERSE = "cholesky_inverse: MPS only supports float type!"
COMPLEX_LU = "linalg.lu_factor(): MPS doesn't support complex types."
COMPLEX_QR = "linalg_qr: MPS currently supports float32 only"
COMPLEX_TRIANGULAR = "linalg.solve.triangular(); Only float is supported!"

# The refusals that not every version has: the first version with it, and the first without.
_SPANS = {
    **dict.fromkeys((POOL_OF_TWO_MINDS, POOL_DOWN, POOL_UP), ((0, 0), (2, 16))),
    FFT_DIMENSIONS: ((2, 14), (2, 16)),
    COMPLEX_QR: ((0, 0), (2, 14)),
    **dict.fromkeys((COMPLEX_LU, COMPLEX_TRIANGULAR), ((0, 0), (2, 15))),
}


def is_in(version: str, text: str) -> bool:
    """Return whether a version of torch has this refusal."""
    if text not in _SPANS:
        return True
    first, end = _SPANS[text]
    return first <= tuple(map(int, version.split(".")[:2])) < end
