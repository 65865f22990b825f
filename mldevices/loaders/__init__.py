"""Loaders whose batches arrive on a device."""

# Pickles name the class here.
from mldevices.loaders.iterator import DeviceIterator as DeviceIterator
