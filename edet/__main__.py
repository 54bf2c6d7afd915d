"""`python -m edet`, which is also how torchrun starts it."""

import sys

from edet.cli import main

sys.exit(main())
