"""Serve one engine: its arguments come as JSON, then each line in is a call and each line out is the result."""

import importlib
import json
import os
import resource
import sys

from benchmarks.engines.base import Workload

# Native runtimes print to standard output, so the replies take it over and the rest goes to the log.
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

module, workload, options = json.loads(sys.argv[1])

# A runtime that asks for too much should fail by itself, and not leave the kernel to pick a process to kill. The limit
# would also count the addresses that archc reserves for a state and never touches.
if module != "bundle":
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    resource.setrlimit(resource.RLIMIT_DATA, (half, half))

engine = importlib.import_module(f"benchmarks.engines.{module}").Runtime(Workload(**workload), **options)
for line in sys.stdin:
    method, *arguments = json.loads(line)
    print(json.dumps(getattr(engine, method)(*arguments)), file=replies, flush=True)
