"""`python -m rankwise`."""

import sys

from rankwise._cli import main

sys.exit(main())
