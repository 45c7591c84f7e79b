"""What one tensor-parallel rank holds and sends."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class RankShare:
    """All ranks have the same. `archc.passes.rank_share.share_of` reads it off a rank's graph."""

    ranks: int = 1
    fractions: Mapping[str, float] = field(default_factory=dict)  # of each weight and state that is split, by name
    # The float32 values that a rank brings to each collective, for one token.
    all_reduces: tuple[int, ...] = ()
    all_gathers: tuple[int, ...] = ()
    of_head: "RankShare | None" = None  # of the model's prediction head

    @property
    def sent_bytes(self) -> int:
        """For one token, in a ring: an all-reduce passes on all but its own part twice, and an all-gather once."""
        return round(4 * (self.ranks - 1) * (2 * sum(self.all_reduces) / self.ranks + sum(self.all_gathers)))


UNSPLIT = RankShare()
