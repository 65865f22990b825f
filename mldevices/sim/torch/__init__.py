"""The kernels and rules that the `sim` device and simulated CUDA share in torch."""
