"""`python -m specjax`."""

import sys

from specjax._cli import main

sys.exit(main())
