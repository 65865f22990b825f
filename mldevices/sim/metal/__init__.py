"""Simulated Metal: `bindings` go in `torch._C`, and `kernels` on MPS's own keys."""
