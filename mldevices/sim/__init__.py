"""Simulated GPUs: the `sim` device, which is a plug-in, and CUDA for ``mldevices sim``.

`plugin` is the way in for the first and `cuda` for the second. They share `recorder`, and the
kernels and rules in `torch`.
"""
