"""The time to choose one token from a large vocabulary."""

from functools import partial
from timeit import repeat

import numpy as np

from archc.runtime.generation.choosing import HostChooser
from archc.runtime.generation.sampling import Sampler, Sampling

SETTINGS = {
    "greedy": Sampling(),
    "temperature": Sampling(temperature=1),
    "top-k 40, top-p 0.95": Sampling(temperature=1, top_k=40, top_p=0.95),
    "top-p 0.95": Sampling(temperature=1, top_p=0.95),
    "greedy, 5 logprobs": Sampling(logprobs=5),
}


def measure(vocab: int) -> None:
    logits = 3 * np.random.default_rng(0).standard_normal(vocab, np.float32)
    for name, settings in SETTINGS.items():
        choose = partial(HostChooser().choose, [Sampler(settings, [])], [logits])
        seconds = min(repeat(choose, number=10, repeat=10)) / 10
        print(f"{name}: {seconds * 1e6:.0f} microseconds")
