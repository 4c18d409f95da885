"""Which NumPy is installed. Where its releases answer differently, so does compiled code."""

import numpy as np

_VERSION = np.lib.NumpyVersion(np.__version__)
NUMPY: tuple[int, int] = (_VERSION.major, _VERSION.minor)
