"""The entry point of `python -m pytest_c10d`, which is the same as the `c10d-test` command."""

import sys

from .cli.main import main

sys.exit(main())
