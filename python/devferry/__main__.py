"""`python -m devferry`."""

import sys

from devferry._command import main

if __name__ == "__main__":
    sys.exit(main())
