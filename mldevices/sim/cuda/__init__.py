"""Simulated CUDA and ROCm: `bindings` go in `torch._C`, and `kernels` on CUDA's own keys."""
