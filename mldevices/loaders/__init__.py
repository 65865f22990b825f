"""Loaders whose batches arrive on a device."""
