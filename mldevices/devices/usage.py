"""The error for a spec that a person typed. Importing argparse is slow, so this loads late."""

import argparse

from mldevices.errors import DeviceError


class SpecError(DeviceError, ValueError, argparse.ArgumentTypeError):
    """argparse makes a usage error of it, and pydantic a validation error."""
