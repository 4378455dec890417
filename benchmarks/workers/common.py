"""What speed workers share: the job is JSON in the one argument, the result one printed line."""

import json
import sys
import time
from importlib.metadata import version


def read_job():
    return json.loads(sys.argv[1])


def seconds_for(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def write_result(packages, **figures):
    print(json.dumps(figures | {"versions": {name: version(name) for name in packages}}))
