"""How many tokens a prediction head should guess for an answer, by how its guesses have fared there.

Costs are in plain decoding steps. They are estimated and not timed, so the same request makes the same calls.
"""

from dataclasses import dataclass

from archc.runtime.generation.step_costs import Cost

MOST_GUESSES = 5  # later ones are seldom right, and a seventh token costs the CPU kernels far more than a sixth
MEMORY = 0.97  # what a guess counts for after each later one
RETRY_LOSS = 0.006  # of an answer's time, which goes to trying again when guessing does not pay
MOST_LOSS = 0.015  # of an answer's time, at which guessing stops however good it looks
MOST_SAVED = 8.0  # savings past this are forgotten, so that an answer soon stops when its guesses turn bad
LEAST_GAIN = 1.03  # a smaller one is within the error of the estimates


@dataclass
class Acceptance:
    """One answer's record. It starts as if three guesses had been right 80% of the time, as released heads are."""

    horizon: int  # tokens that the answer is taken to have, until it has more
    right: float = 2.4
    tried: float = 3.0  # guesses whose predecessors were all right
    saved: float = 0.0  # steps, less what guessing has cost
    tokens: int = 0

    def count(self, cost: Cost, room: int) -> int:
        """The number of guesses that gives the most tokens for their cost. One miss never uses up what may be lost."""
        rate, tokens, best, best_gain = self.right / self.tried, 1.0, 0, LEAST_GAIN
        allowed = self.saved + MOST_LOSS * max(self.tokens, self.horizon)
        most = min(room, MOST_GUESSES) if allowed > (cost(1) - 1) / 2 else 0
        for count in range(1, most + 1):
            tokens += rate**count
            if (gain := tokens / cost(count)) <= best_gain or (best and cost(count) - 1 > allowed / 2):
                break
            best, best_gain = count, gain
        return best or int(room > 0 and self._may_retry(cost(1)))

    def record(self, guessed: int, right: int, cost: float) -> None:
        tried = min(right + 1, guessed)
        self.right, self.tried = self.right * MEMORY**tried + right, self.tried * MEMORY**tried + tried
        self.saved = min(self.saved + right + 1 - cost, MOST_SAVED)
        self.tokens += right + 1

    def _may_retry(self, cost: float) -> bool:
        """Whether a right guess would pay, and a wrong one can be afforded."""
        return LEAST_GAIN * cost < 2 and self.saved + RETRY_LOSS * self.tokens >= cost - 1
