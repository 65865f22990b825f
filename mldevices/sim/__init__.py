"""Simulated GPUs: the `sim` device, which is a plug-in, and those of ``mldevices sim``.

`plugin` is the way in for the first. For the second, `launch` starts the command with `site` on its
path. When a process there imports torch, `start` loads `runtime.cpp`, and then `cuda` or `metal`,
as the GPU's entry in `profiles` says. All share `recorder`, and the kernels and rules in `torch`.
"""
