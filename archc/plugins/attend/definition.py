"""What attention means: scores for every key, a mask, one softmax."""

import torch
from torch import Tensor

from archc.plugins.cache.definition import recent, spans

QUERIES = 128  # of a row are scored at once
SCORES = 2**25  # fewer are, if they would make more scores than this


def attend(
    q: Tensor,
    past: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    value_dim: int,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    rate: int = 1,
    selection: Tensor | None = None,
    block: int = 1,
    ring_keys: Tensor | None = None,
    ring_values: Tensor | None = None,
    new_keys: Tensor | None = None,
    new_values: Tensor | None = None,
    window: int = 0,
    chunked: bool = False,
    sinks: Tensor | None = None,
    score_cap: float | None = None,
) -> Tensor:
    out = q.new_zeros(*q.shape[:3], value_dim)
    for rows, start, end in spans(past, lengths):
        first = max(0, start - window + 1)
        if keys is not None:
            cached_keys = keys[rows, :, : end // rate].to(q.dtype)
            cached_values = cached_keys if values is None else values[rows, :, : end // rate].to(q.dtype)
        if ring_keys is not None and new_keys is not None:
            recent_keys = recent_values = recent(ring_keys[rows], new_keys[rows], start, first, end)
            if ring_values is not None and new_values is not None:
                recent_values = recent(ring_values[rows], new_values[rows], start, first, end)

        queries = min(QUERIES, max(8, SCORES // (len(q[rows]) * q.shape[2] * end)))
        for at in range(start, end, queries):
            stop = min(at + queries, end)
            tokens, position = slice(at - start, stop - start), torch.arange(at, stop, device=q.device)[:, None, None]
            k, v, masks = [], [], []
            if keys is not None:
                entry = torch.arange(stop // rate, device=q.device)
                k.append(cached_keys[:, :, : len(entry)])
                v.append(cached_values[:, :, : len(entry), :value_dim])
                masks.append(entry < (position + 1) // rate)
                if selection is not None:
                    listed = _listed(selection[rows, tokens], len(entry) // block + 1)
                    masks[-1] = masks[-1] & listed[..., entry // block]
            if window:
                low = max(0, at - window + 1)
                other = torch.arange(low, stop, device=q.device)
                k.append(recent_keys[:, :, low - first : stop - first])
                v.append(recent_values[:, :, low - first : stop - first, :value_dim])
                oldest = position // window * window if chunked else position - window + 1
                masks.append((oldest <= other) & (other <= position))
            visible = torch.cat([mask.expand(len(k[0]), -1, k[0].shape[1], -1) for mask in masks], -1)
            out[rows, tokens] = _weigh(q[rows, tokens] * scale, _joined(k), _joined(v), visible, sinks, score_cap)
    return out


def _joined(sources: list[Tensor]) -> Tensor:
    return torch.cat(sources, 2) if len(sources) > 1 else sources[0]  # a long cache is not copied


def _listed(selection: Tensor, runs: int) -> Tensor:
    """[..., top] indices as a mask [..., runs]."""
    mask = selection.new_zeros(*selection.shape[:-1], runs + 1, dtype=torch.bool)
    return mask.scatter(-1, selection.long() + 1, True)[..., 1:]


def _weigh(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None, cap: float | None) -> Tensor:
    """q [rows, tokens, heads, width] over keys [rows, key heads, n, width].

    `visible` [rows, tokens, key heads, n] marks the keys that each query sees.
    """
    scores = torch.einsum("btgqd,bgnd->bgtqn", q.unflatten(2, (keys.shape[1], -1)), keys)
    if cap is not None:
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(~visible.transpose(1, 2)[:, :, :, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(keys.shape[1], 1, -1, 1).expand(*scores.shape[:-1], 1)], -1)
    return torch.einsum("bgtqn,bgnd->btgqd", scores.softmax(-1)[..., : keys.shape[2]], values).flatten(2, 3)


def attend_latent(
    q: Tensor,
    past: Tensor,
    lengths: Tensor,
    *,
    cache: Tensor,
    up: Tensor,
    scale: float,
    selection: Tensor | None,
    block: int = 1,
    sinks: Tensor | None = None,
) -> Tensor:
    heads, _, rank = up.shape
    seen = cache[:, 0, : int((past + lengths).max())].to(q.dtype)
    latent, shared = seen[..., :rank], seen[..., rank:]
    expanded = torch.einsum("bnr,hdr->bhnd", latent, up[:])
    content = q.shape[-1] - shared.shape[-1]
    keys = torch.cat([expanded[..., :content], shared[:, None].expand(-1, heads, -1, -1)], -1)
    values = expanded[..., content:]
    return attend(
        q,
        past,
        lengths,
        scale=scale,
        value_dim=values.shape[-1],
        keys=keys,
        values=values,
        selection=selection,
        block=block,
        sinks=sinks,
    )
