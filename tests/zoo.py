"""Small models with odd sizes that between them use every block and option, and schedules to feed them by."""

import numpy as np

from archc import blocks as b
from archc.blocks.model import Layer, Model
from archc.graph.eager import Eager
from archc.graph.lower import lower
from archc.options import Options
from archc.runtime.model import Model as Running
from archc.weights.source import Seeded

YARN = b.Yarn(factor=4.0, original=32)
LAST = b.PartialRope(channels=8, last=True, pairs="adjacent", theta=100.0, scaling=YARN)
MLP = b.Mlp(width=44)
DSA = b.Dsa(heads=16, head_dim=12, top=9, rope=b.PartialRope(channels=4))
V4 = {"heads": 6, "head_dim": 20, "q_rank": 18, "out_groups": 2, "out_rank": 14, "window": 7, "rope": LAST}
GQA = {"heads": 6, "kv_heads": 2, "head_dim": 12}
MLA = {"heads": 3, "head_dim": 10, "rope_dim": 6, "kv_rank": 22}
SSM = {"heads": 4, "head_dim": 6, "state": 5, "groups": 2}
NGRAMS = b.Ngrams(order=4, heads=2, head_dim=5, buckets=50, multiple=8, stop=3, conv=3)
CLAMPED = b.SwiGlu(limit=1.5, alpha=1.7, shift=1.0)


def model(*layers, **options):
    return Model(vocab=97, width=40, context=4096, layers=tuple(Layer(*layer) for layer in layers), **options)


ZOO = {
    "dense": model(
        (b.Gqa(**GQA, rope=b.Rope(scaling=b.Llama3Scaling(factor=8.0, original=32)), qkv_bias=True), MLP),
        (b.Mha(heads=3, head_dim=18, gate="sigmoid", sinks=True, temperature=b.Temperature(every=9)), MLP),
        (b.Mqa(heads=20, head_dim=8, chunk=11, qk_norm=True, qk_norm_weights=False), b.Mlp(width=33, bias=True)),
        norm_offset=True,
    ),
    "shared": model(
        (b.Gqa(**GQA, window=9, rope=b.Rope(), qk_norm=True, v_norm=True), b.Mlp(width=44, activation=b.GeGlu())),
        (b.Gqa(**GQA, k_eq_v=True, rope=b.ProportionalRope(fraction=0.5), scale=0.5), MLP),
        (b.Gqa(**GQA, window=9, shared_kv=True), b.Mlp(width=20, activation=b.GeGlu(exact=True))),
        (
            b.Gqa(**GQA, shared_kv=True),
            b.Dual(dense=MLP, routed=b.Moe(experts=5, active=2, width=18, expert_scales=True)),
        ),
        residual=b.Additive(post_norm=True),
        tied=True,
        scale_embedding=True,
        logit_cap=3.0,
        layer_inputs=10,
        layer_scalars=True,
    ),
    "compressed": model(
        (
            b.Compressed(**V4, rate=10),
            b.Moe(experts=6, active=3, width=24, hashed=True, score="sqrt_softplus", shared=1),
        ),
        (
            b.Compressed(**V4, rate=4, overlap=True, index=b.Dsa(heads=16, head_dim=12, top=5, rope=LAST)),
            b.Moe(experts=6, active=2, width=24, router_bias=True, activation=b.SwiGlu(limit=1.5)),
        ),
        (b.Compressed(**V4), MLP),
        residual=b.HyperConnections(),
    ),
    "sparse": model(
        (b.Mla(**MLA, q_rank=16, value_dim=14, rope=b.Rope(pairs="adjacent"), index=DSA), MLP),
        (
            b.Mla(**MLA, index=b.Reuse()),
            b.Moe(experts=12, active=3, width=20, score="sigmoid", router_bias=True, groups=4, top_groups=2, scale=2.5),
        ),
        (b.Gqa(**GQA, index=b.Msa(head_dim=10, block=6, top=3, rope=b.Rope())), b.Mlp(width=30, activation=CLAMPED)),
        (
            b.Gqa(**GQA, index=DSA),
            b.Moe(experts=4, active=1, width=20, score="sigmoid", weigh_input=True, renormalize=False),
        ),
    ),
    "delta": model(
        (b.GatedDeltaNet(key_heads=2, value_heads=4, head_dim=12, value_dim=20), MLP),
        (b.Kda(heads=3, head_dim=14), b.Moe(experts=4, active=2, width=20, shared_width=28, shared_gate=True)),
        (
            b.Kda(heads=2, head_dim=16, decay_bound=5.0, full_gate=True, conv=3),
            b.Moe(
                experts=4, active=2, width=20, latent=24, latent_norm=True, activation=b.Situ(gate_cap=1.5, up_cap=2.5)
            ),
        ),
        (b.Mla(**MLA, gate="sigmoid"), MLP),
        residual=b.AttentionResiduals(block=2),
    ),
    "pooled": model(
        (b.GatedDeltaNet(key_heads=1, value_heads=2, head_dim=12, gate="sigmoid", beta_scale=2.0, norm_eps=1e-3), MLP),
        (b.Gqa(**GQA, index=b.Qsa(heads=16, head_dim=10, top=4, pool=3, rope=b.PartialRope(channels=4))), MLP),
        (b.Mla(**MLA | {"rope_dim": 0}, index=b.Dsa(heads=16, head_dim=12, top=3, pool=5, eps=1e-3)), MLP),
        (b.Mla(**MLA, index=b.Reuse(), sinks=True, gate="sigmoid", gate_per_head=True, lookup=NGRAMS),),
        residual=b.GatedStreams(streams=3, rank=9),
    ),
    "unmixed": model(
        (b.Kda(heads=2, head_dim=10, full_decay=True),),
        (b.Mla(**MLA | {"rope_dim": 0}, sinks=True), MLP),
        residual=b.HyperConnections(streams=3, mixing=False, write_scale=1.5, write_eps=1e-3, merge="mean"),
    ),
    "state_space": model(
        (b.Mamba2(heads=6, head_dim=8, state=12, groups=2),),
        (None, b.Moe(experts=4, active=2, width=20, activation=b.SquaredRelu(), shared=2)),
        (b.Mamba1(state=5, step_rank=6, norms=True), MLP),
        (b.Lightning(heads=3, head_dim=10, skip_gain=1.5, branch_gain=0.9),),
        (b.LinearAttention(heads=2, head_dim=18),),
        residual=b.Additive(normed_skip=True),
    ),
    "hybrid": model(
        (
            b.Parallel(
                first=b.Gqa(**GQA, window=9, value_dim=10, score_cap=0.8, sinks=True, branch_gain=0.7),
                second=b.Mamba2(**SSM, norm_before_gate=True, step_bias=True, step_gain=0.8, u_gain=1.3, b_gain=0.6),
                first_input_gain=1.2,
            ),
            b.Mlp(width=30, gate_gain=0.7, activation=b.SwiGlu(limit=0.5, clip_after=True)),
        ),
        (
            b.GatedConvolution(conv=3, bias=True, norm_after=True),
            b.Moe(
                **{"experts": 6, "active": 2, "width": 20, "groups": 3, "top_groups": 2, "group_best": 1},
                **{"bias": True, "logit_bias": True, "renormalize_eps": 0.01, "shared": 1},
                shared_activation=CLAMPED,
            ),
        ),
        (
            b.Parallel(
                first=b.Mamba2(**SSM, norm=False, gate_gain=0.9, c_gain=1.1),
                second=b.Mha(
                    **{"heads": 3, "head_dim": 10, "value_dim": 18, "score_cap": 1.5, "gate": "sigmoid"},
                    **{"gate_per_head": True, "qk_norm": True, "qk_norm_across_heads": True},
                ),
                second_input_gain=0.8,
            ),
        ),
        embedding_gain=1.5,
        logit_gain=0.8,
    ),
}


def eager(spec, source=None, options=None, quantize=None):
    options = options or Options(max_context=256)
    return Running(Eager(lower(spec, options), source or Seeded(0), quantize=quantize), options.max_context)


def prompts(vocab=97, length=75, seed=0):
    return np.random.default_rng(seed).integers(vocab, size=(2, length))


# For two rows of n tokens: where each call ends in each row.
SCHEDULES = {
    "one-shot": lambda n: [(n, n)],
    "split": lambda n: [(end, end) for end in (5, 6, 19, n - 3, n)],
    "token by token": lambda n: [(end, end) for end in range(1, n + 1)],
    "ragged": lambda n: [(3, 34), (30, 34), (31, 35), (n, 41), (n, n)],
}


def logits(running, ids, schedule="one-shot"):
    """[2, n, vocab] for ids [2, n]."""
    state, calls, done = running.new_state(2), [], (0, 0)
    for ends in SCHEDULES[schedule](ids.shape[1]):
        calls.append(running([row[a:z] for row, a, z in zip(ids, done, ends, strict=True)], state, all_logits=True))
        done = ends
    return np.stack([np.concatenate(row) for row in zip(*calls, strict=True)])
