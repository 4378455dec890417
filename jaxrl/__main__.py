"""`python -m jaxrl`."""

import sys

from jaxrl.cli.main import main

sys.exit(main())
