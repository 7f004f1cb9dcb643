"""Usage: python -m rankwise._bazel SOURCE... [-- PYTEST_ARGUMENT...]"""

import sys

from .monitor import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
