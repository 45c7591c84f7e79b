"""Each plugin at the sizes of the released models."""

from functools import partial

from archc import blocks
from tests.operators.operands import (
    attention,
    compressor,
    convolution,
    hashes,
    latent_attention,
    mixture,
    projection,
    recurrence,
    scanned,
    selection,
)

SLOTS = 8192
_attention, _selection = partial(attention, slots=SLOTS), partial(selection, width=128, slots=SLOTS)
_latent = partial(_attention, heads=64, width=576, value_dim=512, separate=False)

PUBLISHED = {
    "MLA": partial(latent_attention, heads=32, content=128, shared=64, value=128, rank=512, slots=SLOTS),
    "DSA attention": partial(_latent, top=2048),
    "CSA attention": partial(
        _attention, heads=128, width=512, separate=False, rate=4, top=1024, window=128, sinks=True
    ),
    "MSA attention": partial(_attention, heads=64, key_heads=4, width=128, top=16, block=128, lists=4),
    "Gemma 4 global": partial(_attention, heads=16, key_heads=2, width=512),
    "Gemma 4 window": partial(_attention, heads=16, key_heads=8, width=256, rate=0, window=1024),
    "Llama 4 chunk, float8": partial(
        _attention, heads=40, key_heads=8, width=128, rate=0, window=8192, chunked=True, cache="float8"
    ),
    "DSA index": partial(_selection, heads=64, weights=True, top=2048),
    "MSA index": partial(_selection, heads=4, top=16, block=128, local=1),
    "CSA compressor": partial(compressor, rate=4, width=512, overlap=True),
    "HCA compressor": partial(compressor, rate=128, width=512, overlap=False),
    "convolution": partial(convolution, width=8192),
    "n-grams": partial(hashes, sizes=blocks.Ngrams(heads=8, head_dim=160, buckets=20_000_000, stop=0).sizes()),
    "GDN": partial(recurrence, decays=1, delta=True, heads=32, key_heads=16, width=128, values=128),
    "KDA": partial(recurrence, decays=128, delta=True, heads=32, key_heads=32, width=128, values=128),
    "Mamba-2": partial(recurrence, decays=1, delta=False, heads=64, key_heads=8, width=128, values=64),
    "Mamba-1": partial(scanned, size=16, width=8192, then=abs),
    "hyper-connection projection": partial(projection, stored="float32", shape=(24, 28672)),
    "int4 projection": partial(projection, stored="int4", shape=(512, 4096)),
    "experts": partial(mixture, activation=blocks.SwiGlu(), count=256, active=8, width=256, inner=256),
}
