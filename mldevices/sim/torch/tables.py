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
    self other: add sub rsub mul div floor_divide fmod remainder eq ne lt le gt ge maximum minimum
        fmax fmin atan2 copysign hypot xlogy special_xlog1py special_zeta bitwise_and bitwise_or
        bitwise_xor bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ __ilshift__
        __irshift__ logical_and logical_or logical_xor where;
    condition: where;
    self exponent: pow;
    self values: heaviside;
    values: index_put _index_put_impl;
    value: fill masked_fill index_fill;
    weight: lerp;
    tensor2: addcmul;
    lr: _fused_adam _fused_adamw _fused_sgd _fused_adagrad;
    x n: special_chebyshev_polynomial_t special_chebyshev_polynomial_u
        special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_hermite_polynomial_h
        special_hermite_polynomial_he special_laguerre_polynomial_l special_legendre_polynomial_p
        special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
        special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w
""")
# The inputs that may be on the host, whatever their shape.
ON_HOST = _arguments("p: bernoulli")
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
IN_16_BITS_ONLY_ON_CUDA = _names("""
    avg_pool3d avg_pool3d_backward _fft_r2c _fft_c2r _fft_c2c _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
    multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward
    multilabel_margin_loss_backward
""")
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
