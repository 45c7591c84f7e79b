"""flash-linear-attention's naive forms, and the layers that the references put around them.

`scripts/test` installs that package in a folder of its own, because transformers would call its kernels if it could
import it. A naive form needs nothing else of the package, so it is loaded by its path.
"""

import runpy
import sys
from functools import cache
from pathlib import Path

import pytest
from torch.nn.functional import conv1d, pad, silu

FOLDER = Path(sys.prefix) / "fla"


@cache
def naive(operator, function):
    if not FOLDER.is_dir():
        pytest.skip(f"needs `pip install --no-deps --target {FOLDER} fla-core`")
    return runpy.run_path(str(FOLDER / "fla" / "ops" / operator / "naive.py"))[function]


def convolved(x, weight):
    """A causal depthwise convolution of x [batch, tokens, channels] with weight [taps, channels], and then SiLU."""
    return silu(conv1d(pad(x.mT, (len(weight) - 1, 0)), weight.T[:, None], groups=x.shape[-1])).mT


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
