"""Rotary embeddings from `rope_parameters`, or from the older `rope_theta` and `rope_scaling`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from archc.blocks import LinearScaling, Llama3Scaling, LongRope, PartialRope, ProportionalRope, Rope, Yarn
from archc.blocks.rope import Scaling
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.parts import GLOBAL, LOCAL, context, head_dim

KINDS = {kind: kind for kind in ("default", "linear", "llama3", "yarn", "longrope", "proportional")}
FRACTION = "partial_rotary_factor"
ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rotary:
    """The settings of one rotary embedding, before a family says which channels it turns."""

    theta: float
    scaling: Scaling | None
    fraction: float
    proportional: bool
    keys: Keys  # where the fraction is given, if it is

    def full(self, label: str = "rotary", **options: Any) -> Rope:
        if self.proportional:
            return self._make(ProportionalRope, label, fraction=self.fraction, **options)
        if self.fraction != 1:
            raise self.keys.error(FRACTION, f"is {self.fraction}, but this family rotates whole heads")
        return self._make(Rope, label, **options)

    def partial(self, label: str = "rotary") -> Rope:
        if self.fraction == 1 or self.proportional:
            return self.full(label)
        return self._make(PartialRope, label, fraction=self.fraction)

    def channels(self, count: int, head_dim: int, label: str = "rotary", last: bool = False, **options: Any) -> Rope:
        if self.proportional:
            raise self.keys.error("rope_type", 'cannot be "proportional" in this family')
        if count == head_dim:
            return self._make(Rope, label, **options)
        return self._make(PartialRope, label, channels=count, last=last, **options)

    def _make(self, kind: type[Rope], label: str, **options: Any) -> Rope:
        return kind(label=label, theta=self.theta, scaling=self.scaling, **options)


def parameters(c: Keys) -> Keys:
    """The one section that holds the settings."""
    old, new = c.section("rope_scaling"), c.section("rope_parameters")
    if old.values and new.values and old.values != new.values:
        raise c.error("rope_scaling", "disagrees with `rope_parameters`; keep one of them")
    if old.values:
        new.ignore("*")
    return old if old.values else new


def global_scaling(c: Keys) -> Keys:
    """`rope_scaling`, in a family where it reaches only the full layers."""
    old = c.section("rope_scaling")
    if "rope_type" not in old and old.values.get("type", "default") != "default":
        old.departs("type")
    return old


def local_and_global(c: Keys) -> tuple[Keys, Keys]:
    """The sections for windowed layers and for full ones, where an older `rope_scaling` is the second."""
    ropes, old = c.section("rope_parameters"), global_scaling(c)
    if old.values and ropes.values:
        raise c.error("rope_scaling", "cannot be combined with `rope_parameters`")
    return ropes.section(LOCAL), old if old.values else ropes.section(GLOBAL)


def typed_layers(c: Keys, usual: list[str], *others: str) -> list[str]:
    """Each layer's type. The window and the rotary section of a type that no layer has cannot change the logits."""
    kinds = c.per_layer("layer_types", {kind: kind for kind in (LOCAL, GLOBAL, *others)}) or usual
    c.section("rope_parameters").ignore(*{LOCAL, GLOBAL} - set(kinds))
    c.ignore("sliding_window")
    return kinds


def by_layer_type(c: Keys, kind: str, usual: Mapping[str, Mapping[str, Any]]) -> Rotary:
    """For families that read only a section of `rope_parameters` for each type of layer, and have `usual` ones."""
    c.expect("rope_scaling", None)
    ropes = c.section("rope_parameters")
    p = ropes.section(kind)
    if not ropes.values:
        p.defaults = usual[kind]
    elif kind not in ropes:
        raise ropes.error(kind, "is missing")
    # A copy outside the sections is harmless if it repeats one of them, and this one does not fall back on it.
    sections = [p.defaults, *(section for section in ropes.values.values() if isinstance(section, dict))]
    c.expect("rope_theta", p.number("rope_theta"), *(section.get("rope_theta") for section in sections))
    ropes.expect(ORIGINAL, *(section.get(ORIGINAL) for section in sections))
    c.expect(FRACTION, None, 1.0, *(section.get(FRACTION) for section in sections if FRACTION in p))
    return rotary(c, p)


def rotary(
    c: Keys,
    p: Keys | None = None,
    *,
    theta: float | None = None,
    scales_scores: bool = False,
    kinds: Mapping[str, str] = KINDS,
) -> Rotary:
    """Read the section `p` of the config `c`. Its keys override those beside it, such as `theta`.

    With `scales_scores`, YaRN's `mscale_all_dim` multiplies whole attention scores, as in DeepSeek-V3.
    """
    nested, p = p is not None, p or parameters(c)
    kind = p.choice(("rope_type", "type"), kinds, "default")
    p.ignore("mrope_section", "mrope_interleaved")  # text has the same position on every axis
    theta = p.number("rope_theta", default=theta or c.number("rope_theta", default=10000.0))
    fraction = p.number_or_none(FRACTION, default=c.number_or_none(FRACTION)) or 1.0
    scaling = _scaling(c, p, kind, fraction, scales_scores)
    if nested and isinstance(scaling, Llama3Scaling | Yarn | LongRope):
        # transformers reads neither of these in a model with several rotary embeddings.
        c.expect(ORIGINAL, p.count_or_none(ORIGINAL) or context(c))
        p.expect("truncate", True)
    return Rotary(theta, scaling, fraction, kind == "proportional", keys=p if FRACTION in p else c)


def _scaling(c: Keys, p: Keys, kind: str, fraction: float, scales_scores: bool) -> Scaling | None:
    if kind == "default":
        p.expect("factor", 1)
        return None
    if kind in ("linear", "proportional"):
        factor = p.number("factor", default=1.0 if kind == "proportional" else None)
        return LinearScaling(factor=factor) if factor != 1 else None
    original = c.count_or_none(ORIGINAL, default=p.count_or_none(ORIGINAL)) or context(c)
    if kind == "llama3":
        low, high = p.number("low_freq_factor"), p.number("high_freq_factor")
        return Llama3Scaling(factor=p.number("factor"), original=original, low=low, high=high)
    factor = p.number_or_none("factor") or context(c) / original
    if kind == "longrope":
        short, long = (p.numbers(f"{length}_factor", int(head_dim(c) * fraction) // 2) for length in ("short", "long"))
        amplitude = p.number_or_none("attention_factor")
        return LongRope(factor=factor, original=original, short=short, long=long, amplitude=amplitude)
    yarn = Yarn(
        factor=factor,
        original=original,
        beta_fast=p.amount("beta_fast") or 32.0,
        beta_slow=p.amount("beta_slow") or 1.0,
        truncate=p.flag("truncate", default=True),
    )
    return _with_gains(yarn, p, scales_scores)


def _with_gains(yarn: Yarn, p: Keys, scales_scores: bool) -> Yarn:
    """Give the gains that the keys mean, in the plainest options that express them."""
    mscale, all_dim = p.amount("mscale"), p.amount("mscale_all_dim")
    ratio = replace(yarn, mscale=mscale, score_mscale=all_dim) if mscale and all_dim else yarn
    amplitude = p.number_or_none("attention_factor") or ratio.table_gain()
    yarn = replace(yarn, score_mscale=all_dim if scales_scores else 0.0)
    return yarn if yarn.table_gain() == amplitude else replace(yarn, amplitude=amplitude)
