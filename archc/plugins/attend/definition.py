"""What attention means: scores for every key, a mask, one softmax."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from archc.plugins.attend.rules import oldest_seen
from archc.plugins.attend.score import count_terms
from archc.plugins.cache.definition import recent, spans
from archc.plugins.select.definition import listed
from archc.plugins.tokenwise.definition import tokenwise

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
    relative: Tensor | None = None,
    profiles: Tensor | None = None,
    score: fx.Graph | None = None,
    query_terms: Tensor | None = None,
    key_terms: Tensor | None = None,
    ring_terms: Tensor | None = None,
    new_terms: Tensor | None = None,
) -> Tensor:
    out, heads = q.new_zeros(*q.shape[:3], value_dim), q.shape[2]
    # A weight is the same for every token.
    sinks = None if sinks is None else sinks.expand(q.shape[:3])
    query_terms = None if query_terms is None else query_terms.expand(*q.shape[:2], -1, -1)
    for rows, start, end in spans(past, lengths):
        first = max(0, oldest_seen(start, window, chunked)) if window else start
        # Each source has keys, values and terms as [rows, heads, entries, width], and None for those that it lacks.
        cached = [None if x is None else x[rows, :, : end // rate].to(q.dtype) for x in (keys, values, key_terms)]
        latest = [
            None if ring is None or new is None else recent(ring[rows], new[rows], start, first, end)
            for ring, new in ((ring_keys, new_keys), (ring_values, new_values), (ring_terms, new_terms))
        ]
        queries = min(QUERIES, max(8, SCORES // (len(q[rows]) * heads * end)))
        for at in range(start, end, queries):
            stop = min(at + queries, end)
            tokens, position = slice(at - start, stop - start), torch.arange(at, stop, device=q.device)[:, None, None]
            sources, places, masks = [], [], []
            if keys is not None:
                entry = torch.arange(stop // rate, device=q.device)
                sources.append(_entries(cached, 0, len(entry)))
                places.append((entry + 1) * rate - 1)
                masks.append(places[-1] <= position)
                if selection is not None:
                    chosen = listed(selection[rows, tokens], len(entry) // block + 1)
                    masks[-1] = masks[-1] & chosen[..., entry // block]
            if window:
                low = max(0, oldest_seen(at, window, chunked))
                sources.append(_entries(latest, low - first, stop - first))
                places.append(torch.arange(low, stop, device=q.device))
                masks.append((oldest_seen(position, window, chunked) <= places[-1]) & (places[-1] <= position))
            k, v, terms = map(_joined, zip(*sources, strict=True))
            key_heads = k.shape[1]
            visible = torch.cat([mask.expand(len(k), -1, key_heads, -1) for mask in masks], -1)

            # From here on, tensors are [rows, key heads, tokens, heads that share them, keys], or broadcast to that.
            scores = torch.einsum("bgtqd,bgnd->bgtqn", _grouped(q[rows, tokens] * scale, key_heads), k)
            if relative is not None or score is not None:
                distance = (position - torch.cat(places)).clamp_min(0)  # a later key is masked below
            if relative is not None and profiles is not None:
                biases = functional.pad(_grouped(relative[rows, tokens], key_heads) @ profiles[:].T, (0, 1))
                scores = scores + biases.gather(-1, distance.clamp_max(len(profiles)).expand_as(scores))
            if score is not None:
                head = torch.arange(heads, device=q.device).view(key_heads, 1, -1, 1)
                given = [scores, *(x.to(q.dtype) for x in (distance, position, head))]
                if query_terms is not None:
                    given += _grouped(query_terms[rows, tokens].mT, key_heads).split(1, -1)
                if terms is not None:
                    _, count = count_terms(score, query_terms)
                    given += terms[..., 0].unflatten(1, (count, key_heads, 1, -1)).unbind(1)
                scores = tokenwise(tuple(given), score)[0].expand_as(scores)
            # A query that sees no key gives zeros. Masking all its scores would make its gradients NaN.
            scores = scores.masked_fill(~visible.transpose(1, 2)[:, :, :, None], -torch.inf)
            blind = scores.isneginf().all(-1, keepdim=True)
            scores = scores.masked_fill(blind, 0.0) if blind.any() else scores
            if sinks is not None:
                scores = torch.cat([scores, _grouped(sinks[rows, tokens, :, None], key_heads)], -1)
            weights, v = scores.softmax(-1)[..., : k.shape[2]], (k if v is None else v)[..., :value_dim]
            mixed = torch.einsum("bgtqn,bgnd->bgtqd", weights, v).masked_fill(blind, 0.0)
            out[rows, tokens] = mixed.transpose(1, 2).flatten(2, 3)
    return out


def _entries(source: list[Tensor | None], start: int, stop: int) -> list[Tensor | None]:
    return [None if x is None else x[:, :, start:stop] for x in source]


def _joined(parts: tuple[Any, ...]) -> Any:
    return parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(parts, 2)  # a long cache is not copied


def _grouped(x: Tensor, key_heads: int) -> Tensor:
    """[rows, tokens, heads, n] as [rows, key heads, tokens, heads that share them, n]."""
    return x.unflatten(2, (key_heads, -1)).transpose(1, 2)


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
