"""Stored pickles of NumPy data on the simulated GPU name this module."""

from mldevices.sim.numpy import _restore

__all__ = ["_restore"]
