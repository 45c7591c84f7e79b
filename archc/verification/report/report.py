"""What a verification found, as data, as text, as JSON and as JUnit XML."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from math import inf, isfinite
from shlex import join
from typing import Any

from archc.verification.judge.tolerances import Tolerance
from archc.verification.report.junit import Test, suite
from archc.version import __version__

CHECKS = {
    "residual": "the layer's output",
    "part": "the output of one part of a block",
    "selection": "the top-k selection",
    "groups": "the choice of expert groups",
    "experts": "the choice of experts",
    "flips": "the share of choices that flipped",
    "weights": "a stored weight",
    "adapter": "the size of the adapter's own effect",
    "state": "an entry written to the cache",
    "head": "the head's output",
    "hidden": "the hidden state for the prediction head",
    "logits": "the logits, end to end",
    "boundary": "the error jumps at a boundary",
    "calls": "the error is larger than in one unpadded call",
    "shipped": "the logits without taps",
    "reach": "the logits after calls that leave layers out",
    "genai": "the logits of the GenAI graph",
    "transformers": "the logits against transformers",
    "reference": "the reference's logits against transformers",
    "quality": "the KL divergence from the model",
}
SHOWN = 5  # mismatches in the summary
SHOWN_NODES = 6  # of each


@dataclass(frozen=True)
class Block:
    name: str
    origin: str  # "file:line", or empty

    def __str__(self) -> str:
        return f"`{self.name}` ({self.origin})" if self.origin else f"`{self.name}`"


@dataclass(frozen=True)
class Mismatch:
    """The first token of one row at which one check failed."""

    check: str  # a key of CHECKS
    case: str
    row: int
    position: int
    layer: int | None  # the head comes after the last layer; None for a check of the whole model
    blocks: list[Block]
    error: float  # inf for a value that is not finite, and for a choice that no scores allow
    tolerance: float
    tokens: int = 0  # that failed, this one included
    worst: float = 0.0
    remedy: str | None = None  # the flag that would do, if rounding alone causes such errors
    weight: str | None = None  # its name and first wrong row, for the check `weights`, whose `tokens` count rows
    in_head: bool = False  # it is in the prediction head, which is checked as a model of one layer
    nodes: list[str] = field(default_factory=list)  # of another tool's graph, in those blocks; the products first
    growth: tuple[float, float] | None = None  # the error of its inner values before those blocks, and after them

    def __str__(self) -> str:
        if self.in_head:
            return f"the prediction head: {replace(self, in_head=False, layer=None)}"
        if self.check == "quality":
            return f"{CHECKS[self.check]} is {self.error:.3g}, and --max-kl is {self.tolerance:g}"
        last = self.check == "head" or [block.name for block in self.blocks] == ["head"]
        where = "" if self.layer is None or last else f"layer {self.layer}, "
        if isfinite(self.error):
            size = f"off by {self.error:.2g} (worst {self.worst:.2g}, tolerance {self.tolerance:.2g})"
        elif self.check in ("selection", "groups", "experts"):
            size = "an entry is repeated, missing or not allowed"
        else:
            size = "NaN or infinite"
        blocks = f"; in {' or '.join(map(str, self.blocks))}" if self.blocks else ""
        if self.growth:
            blocks += ", where the error grows from {:.2g} to {:.2g}".format(*self.growth)
        if self.nodes:
            more = len(self.nodes) - SHOWN_NODES
            blocks += f"; nodes {', '.join(self.nodes[:SHOWN_NODES])}" + f" and {more:,} more" * (more > 0)
        if self.weight:
            return f"{where}`{self.weight}` is not the source's: {size}, in {self.tokens:,} of its rows{blocks}"
        return (
            f"{where}position {self.position}: {CHECKS[self.check]}: {size}, "
            f"at {self.tokens:,} of the tokens of case {self.case}, row {self.row}{blocks}"
        )


@dataclass(frozen=True)
class LayerResult:
    layer: int | None  # as in a mismatch
    blocks: list[Block]
    plugins: list[str]
    flips: int  # choices that differ from the reference's within the margin
    tolerance: float
    errors: list[float]  # the worst in each run of `Report.span` positions


@dataclass(frozen=True)
class BlockResult:
    """How close a block's output came, over all tokens."""

    scope: str  # such as "layers.3.mixer"
    precision: str
    typical: float  # the median error
    worst: float
    share: float  # of the logits' squared error, as estimated from how the error grows from block to block
    failed: bool  # any of its checks
    borrows: list[str]  # the other blocks whose keys and values it reads


@dataclass(frozen=True)
class Crossing:
    """A boundary of the architecture, and why no case went past it, if none did."""

    name: str
    tokens: int
    missed: str | None = None
    jumped: bool = False  # only a row that started from a made-up state went past it

    def __str__(self) -> str:
        return f"{self.name} at {self.tokens:,}" + (f" ({self.missed})" if self.missed else "")


@dataclass(frozen=True)
class Divergence:
    """Of a bundle from the float32 model with unquantised weights."""

    text: str | None  # what was read; None for random tokens
    kl: float  # mean, in nats
    same_top_token: float  # the share of positions
    positions: int
    perplexity: float | None = None
    model_perplexity: float | None = None
    reference: str = "the unquantised model"

    def __str__(self) -> str:
        fact = f"KL {self.kl:.2g} from {self.reference}, same top token at {self.same_top_token:.1%} of positions"
        if self.perplexity:
            fact = f"perplexity {self.perplexity:.2f} against the model's {self.model_perplexity:.2f}, {fact}"
        return f"{fact}; on {self.positions:,} " + (f"tokens of {self.text}" if self.text else "random tokens")


@dataclass(frozen=True)
class Audit:
    """How much of a bundle's weights was read back and held to the source."""

    rows: int
    unread: list[str]  # tensors that this release would not write so

    def __str__(self) -> str:
        fact = f"{self.rows:,} rows read back and held to the source"
        if self.unread:
            return f"{fact}, but not {len(self.unread):,} tensors of an unknown kind, such as `{self.unread[0]}`"
        return f"all {fact}"


@dataclass(kw_only=True)
class Report:
    model: str  # the bundle's name
    precision: str
    tolerance: Tolerance
    widened: dict[str, float]  # the tolerances of the tensors in which the model amplifies rounding
    cases: dict[str, list[int]]  # the tokens in each row
    jumps: list[int]  # the first position of each row that started from a made-up state
    boundaries: list[Crossing]
    mismatches: list[Mismatch]  # the first is the earliest layer's earliest position
    worst: dict[str, float]  # by check
    typical: dict[str, float]  # the median, by check
    choices: int
    excused: int  # logits that differ after a near-tie, in runs whose choices cannot be replayed
    layers: list[LayerResult]
    blocks: list[BlockResult]
    span: int
    divergence: Divergence | None = None
    audit: Audit | None = None
    head_worst: dict[str, float] = field(default_factory=dict)  # as `worst`, in a prediction head
    target: str = ""
    weights: str = ""  # their fingerprint, or their seed
    archc: str = __version__
    kernels: list[str] = field(default_factory=list)  # the plugins that run as archc's own kernels
    command: list[str] = field(default_factory=list)  # that makes this report
    notes: list[str] = field(default_factory=list)
    unasked: dict[str, str] = field(default_factory=dict)  # what another tool's graph could not be asked, and why
    against: str = ""  # the reference, if it is not eager execution
    rule: str = ""  # what the logits are held to, if not to `tolerance` at every token

    @property
    def passed(self) -> bool:
        return not self.mismatches

    @property
    def flips(self) -> int:
        return sum(layer.flips for layer in self.layers)

    @property
    def unreached(self) -> list[Crossing]:
        return [boundary for boundary in self.boundaries if boundary.missed]

    def with_audit(self, audit: Audit, mismatches: list[Mismatch]) -> "Report":
        """A layer's wrong weights come after what they did to its output."""
        merged = sorted([*self.mismatches, *mismatches], key=lambda found: inf if found.layer is None else found.layer)
        return replace(self, audit=audit, mismatches=merged)

    def reproduce(self, mismatch: Mismatch) -> str:
        words = [*self.command, "--case", mismatch.case] if mismatch.case in self.cases else self.command
        if mismatch.case == "far" and ("--against", "transformers") in pairwise(words):  # it cannot run that case
            at = words.index("--against")
            words = words[:at] + words[at + 2 :]
        return join(words)

    def distinct(self) -> list[Mismatch]:
        """The first mismatch of each check in each layer."""
        firsts: dict[tuple[str, int | None, bool], Mismatch] = {}
        for mismatch in self.mismatches:
            firsts.setdefault((mismatch.check, mismatch.layer, mismatch.in_head), mismatch)
        return list(firsts.values())

    def headline(self) -> str:
        verdict = "verified" if self.passed else "FAILED"
        against = f" against {self.against}" if self.against else ""
        return f"{verdict}: {self.model} ({', '.join(filter(None, (self.target, self.precision)))}){against}"

    def facts(self) -> dict[str, str]:
        """What was covered and measured."""
        lengths = [length for rows in self.cases.values() for length in rows]
        names = dict.fromkeys(re.sub(r"\d+", "N", name) for name in self.cases)
        facts = {
            "cases": f"{', '.join(names)}; {sum(lengths):,} tokens, up to {max(lengths):,} in a row",
            "crossed": ", ".join(
                str(boundary) for boundary in self.boundaries if not (boundary.missed or boundary.jumped)
            ),
            "jumped": self.jumps and self._jumps(),
            "not reached": ", ".join(map(str, self.unreached)),
            "not asked": "; ".join(f"{name} ({reason})" for name, reason in self.unasked.items()),
            "weights": self.audit and str(self.audit),
            "worst errors": ", ".join(f"{check} {error:.2g}" for check, error in self.worst.items()),
            "in the prediction head": ", ".join(f"{check} {error:.2g}" for check, error in self.head_worst.items()),
            "tolerances": self.rule
            or ", ".join(f"{name} {limit:g}" for name, limit in self.tolerance._asdict().items()),
            "widened": self.widened and self._widenings(),
            "near-ties": self.choices and f"{self.flips:,} of {self.choices:,} choices flipped within the margin",
            "excused": self.excused and f"logits at {self.excused:,} positions differ after a near-tie",
            "quality": self.divergence and str(self.divergence),
            "note": "; ".join(self.notes),
            "checked by": f"archc {self.archc}" + (f", against the weights of {self.weights}" if self.weights else ""),
        }
        return {name: fact for name, fact in facts.items() if isinstance(fact, str) and fact}

    def _jumps(self) -> str:
        """Only a few tokens were fed at each start."""
        starts = ", ".join(f"{start:,}" for start in self.jumps)
        reached = ", ".join(str(boundary) for boundary in self.boundaries if boundary.jumped)
        fact = f"from a made-up state, {self.cases['far'][0]} tokens at {starts} and none between"
        return f"{fact}; so reached {reached}" if reached else fact

    def _widenings(self) -> str:
        inner = [limit for tensor, limit in self.widened.items() if tensor not in ("logits", "reference")]
        parts = [f"{len(inner)} of the layers' checks to at most {max(inner):.2g}"] if inner else []
        parts += [f"{name} to {self.widened[name]:.2g}" for name in ("logits", "reference") if name in self.widened]
        return f"{', '.join(parts)}, since the model amplifies rounding"

    def summary(self) -> str:
        distinct = self.distinct()
        lines = [f"{'also' if index else 'first'}: {mismatch}" for index, mismatch in enumerate(distinct[:SHOWN])]
        if len(distinct) > SHOWN:
            lines.append(f"and {len(distinct) - SHOWN} more")
        if mendable := next((mismatch for mismatch in distinct if mismatch.remedy), None):
            where = "the model" if mendable.layer is None else f"layer {mendable.layer}"
            where = "the prediction head" if mendable.in_head else where
            lines.append(f"cause: {where} is too sensitive to rounding; build with {mendable.remedy}")
        if distinct and self.command:
            lines.append(f"reproduce: {self.reproduce(distinct[0])}")
        lines += [f"{name}: {fact}" for name, fact in self.facts().items()]
        return "\n  ".join([self.headline(), *lines])

    def json(self) -> str:
        """Strict JSON, in which an infinite error is null."""
        document: dict[str, Any] = {"passed": self.passed, "flips": self.flips, **asdict(self)}
        document["tolerance"] = self.tolerance._asdict()
        for entry, mismatch in zip(document["mismatches"], self.mismatches, strict=True):
            entry["reproduce"] = self.reproduce(mismatch)
        return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2)

    def junit(self) -> str:
        """A test for each case, and a skipped one for each boundary or case that was out of reach."""
        tests = []
        for name in dict.fromkeys(
            [*self.cases, *["weights"] * bool(self.audit), *(mismatch.case for mismatch in self.mismatches)]
        ):
            if mismatches := [mismatch for mismatch in self.mismatches if mismatch.case == name]:
                nodes = [f"nodes: {', '.join(mismatches[0].nodes)}"] * bool(mismatches[0].nodes)
                details = "\n".join([*map(str, mismatches), *nodes, f"reproduce: {self.reproduce(mismatches[0])}"])
                tests.append(Test(name, "failure", str(mismatches[0]), details))
            else:
                tests.append(Test(name))
        tests += [
            Test(f"{boundary.name} at {boundary.tokens}", "skipped", str(boundary.missed))
            for boundary in self.unreached
        ]
        tests += [Test(name, "skipped", reason) for name, reason in self.unasked.items()]
        return suite(self.model, tests, {"archc": self.archc, "target": self.target, "weights": self.weights})
