"""Gives the versions of the packages that it is asked for."""

import sys

from common import write_result

write_result(sys.argv[1:])
