"""CHECKPOINT OUT OPTIONS: an archc bundle that has verified. OPTIONS holds the keywords of `archc.build`, as JSON."""

import json
import sys

import archc
from archc.cli.display import Display

if __name__ == "__main__":
    checkpoint, out, options = sys.argv[1:]
    # A default build, which mends what it must. It also succeeds where its bundle cannot run, but then timing fails.
    archc.build(checkpoint, out, **json.loads(options), progress=Display())
