"""NumPy's masked arrays. Their module is slow to import, so this one loads on its own."""

from __future__ import annotations

import numpy as np

from mldevices.adaptors.kinds import Inert
from mldevices.adaptors.wrapped import MASKED

KINDS = {np.ma.MaskedArray: MASKED, type(np.ma.masked): Inert("not an array")}
