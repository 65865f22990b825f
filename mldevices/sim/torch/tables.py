"""What CUDA does otherwise than the CPU, by operator. A name has no overload and no final "_".

`make test-cuda` holds these against torch's own tables, and against its real CUDA build.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _arguments(text: str) -> dict[str, frozenset[str]]:
    """Read lines such as "self other: add mul", which gives those arguments to both operators."""
    table: dict[str, frozenset[str]] = {}
    for group in text.split(";"):
        arguments, _, operators = group.partition(":")
        for operator in operators.split():
            table[operator] = table.get(operator, frozenset()) | _names(arguments)
    return table


# The inputs that may be 0-d tensors on the host. Each operator opts in.
HOST_SCALARS = _arguments("""
    self other: add sub rsub mul div eq ne lt le gt ge;
    values: index_put _index_put_impl;
    value: fill masked_fill index_fill
""")
# The inputs that may be on the host, whatever their shape.
ON_HOST = _arguments("""
    input_lengths target_lengths: _ctc_loss _ctc_loss_backward;
    p: bernoulli
""")
# Operators with a CPU kernel, and none for CUDA.
NOT_ON_CUDA = _names(
    "histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors"
)
MATRIX_PRODUCTS = _names("mm addmm bmm baddbmm addbmm addmv dot vdot")
# Other operators that take integers on the CPU, and not on CUDA.
ONLY_FLOATS = _names(
    "avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices convolution"
)
# Operators that the CPU lacks in 16 bits. They are computed in 32.
IN_16_BITS_ONLY_ON_CUDA = _names("avg_pool3d avg_pool3d_backward _fft_r2c _fft_c2r _fft_c2c")
# Operators that `torch.use_deterministic_algorithms(True)` bars on CUDA alone.
NONDETERMINISTIC = _names("""
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
    adaptive_max_pool2d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
    upsample_trilinear3d_backward reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward _ctc_loss_backward grid_sampler_2d_backward grid_sampler_3d_backward
""")
# The host needs their result, or its size. Each has its name in a report.
WAITS = {
    "_local_scalar_dense": "item",
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), "unique"),
    **{name: name for name in ("nonzero", "masked_select", "equal", "bincount")},
}
