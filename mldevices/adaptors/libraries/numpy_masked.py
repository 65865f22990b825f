"""NumPy's masked arrays. Their module is slow to import, so this one loads on its own."""

import numpy as np

from mldevices.adaptors.arrays.composite import MASKED
from mldevices.adaptors.walk.kinds import Inert

KINDS = {np.ma.MaskedArray: MASKED, type(np.ma.masked): Inert("not an array")}
