"""``python -m mldevices``."""

import sys

from mldevices.cli import main

if __name__ == "__main__":
    sys.exit(main())
