"""Simulated CUDA for unchanged code, which is what ``mldevices sim -- COMMAND`` runs on.

`launch` starts the command with `site` on its path. When a process there imports torch, `start`
loads `runtime.cpp`, puts `bindings` in `torch._C`, and registers the kernels on CUDA's own keys.
"""
