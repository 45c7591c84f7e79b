"""Checking a prediction head. A wrong one changes no answer and only slows them all, so nothing else would show it.

The head is verified as a model of its own, on made-up hidden states. The model is then held to giving the right ones.
"""

from dataclasses import dataclass, replace
from functools import cache
from math import prod

import numpy as np
import torch

from archc.blocks.model import PREDICTION, Model, Predictor
from archc.bundle import Bundle
from archc.graph.lower import GraphRecorder, prune, results
from archc.ir.builder import Builder
from archc.ir.signature import HIDDEN, IDS, PAST, PREVIOUS, TAP
from archc.ir.types import Shape
from archc.ir.value import Value
from archc.options import Options
from archc.plugins.tokenwise import embed, positions
from archc.runtime.loading import open_runner
from archc.runtime.model import feed
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.verification.comparison import Comparison
from archc.verification.judge.findings import relative_error
from archc.verification.judge.tolerances import TOLERANCES, product_precision
from archc.verification.plan.budget import Coverage
from archc.verification.reference.eager import Reference, reference_graph
from archc.verification.report.report import Mismatch, Report
from archc.verification.trial import Status
from archc.verification.weights.audit import audit
from archc.weights.recipes import Computed
from archc.weights.source import Source

PERIOD = 61  # positions after which the made-up hidden states repeat; a prime, so that no window or tile shares it
MODELS_OWN_CASES = ("text", "chat", "length-")  # a head's plan may lack these
TOKENS = 12  # at which a graph's own hidden states are checked


@cache
def _made_up(shape: Shape) -> np.ndarray:
    """They are small, as keys are where a head borrows them."""
    return np.random.default_rng(0).standard_normal((PERIOD, *shape), np.float32) / 8


@dataclass(frozen=True, kw_only=True)
class _SelfFedPredictor(Predictor):
    """A head whose graph looks the made-up states up, so that the reference takes only tokens."""

    def _previous(self, g: Builder) -> Value:
        assert isinstance(g.recorder, GraphRecorder)
        shape, table = (PERIOD, prod(self.hidden_shape)), torch.from_numpy(_made_up(self.hidden_shape)).flatten(1)
        states = g.recorder.recipe(Computed("made_up", shape, "exact", lambda _, start, stop: table[start:stop]))
        return embed(positions(g.ids, g.past, modulus=PERIOD), states).reshape(*self.hidden_shape)


class _SelfFedRunner(Runner):
    """A bundle's head, given the same states."""

    def __init__(self, head: Runner) -> None:
        self.head, inputs = head, dict(head.signature.inputs)
        self._states = _made_up(inputs.pop(PREVIOUS).shape)
        self.signature = replace(head.signature, inputs=inputs)
        self.cut_calls_as(head)

    def allocate(self, batch: int) -> Memory:
        return self.head.allocate(batch)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        at = inputs[PAST][:, None] + np.arange(inputs[IDS].shape[1])
        return self.head.step(inputs | {PREVIOUS: self._states[at % PERIOD]}, memory)


def with_head(
    report: Report, bundle: Bundle, spec: Predictor, source: Source, asked: Coverage, device: str | None, status: Status
) -> Report:
    """The model's report, with what the same checks find in its head. `bundle` is the head's."""
    self_fed = _SelfFedPredictor(**spec.options(), origin=spec.origin)
    asked = replace(asked, cases=[case for case in asked.cases if not case.startswith(MODELS_OWN_CASES)])
    comparison = Comparison(self_fed, source, bundle.options, asked, status=lambda doing: status(f"the head: {doing}"))
    runner = _SelfFedRunner(open_runner(bundle, taps=True, device=device))
    comparison.check_taps(runner)
    wrong_states = check_hidden(runner, self_fed, source, bundle.options, asked.seed)
    del runner
    comparison.check_shipped(_SelfFedRunner(open_runner(bundle, device=device)))
    comparison.settle_doubts()
    own = comparison.report().with_audit(*audit(bundle, spec, source, (), status))
    blocks = [
        replace(
            block, scope=PREDICTION + block.scope, share=0.0, borrows=[PREDICTION + scope for scope in block.borrows]
        )
        for block in own.blocks
    ]
    return replace(
        report,
        mismatches=[*report.mismatches, *(replace(found, in_head=True) for found in (*own.mismatches, *wrong_states))],
        blocks=[*report.blocks, *blocks],
        head_worst=own.worst,
    )


def check_hidden(runner: Runner, spec: Model, source: Source, options: Options, seed: int) -> list[Mismatch]:
    """Hold the hidden states of a runner with taps to what the reference makes of its last residuals."""
    tokens = np.random.default_rng(seed).integers(spec.vocab, size=min(TOKENS, runner.chunk, options.max_context))
    inputs = feed([tokens], np.zeros(1, np.int32), all_logits=True)
    outputs = runner.step(inputs, runner.allocate(1))
    graph = reference_graph(spec, options)
    for name, node in results(graph).items():
        if name.startswith(TAP) and name in outputs:
            with graph.inserting_before(next(iter(graph.nodes))):
                node.replace_all_uses_with(GraphRecorder(graph).input(name, node.meta["type"]).node)
    graph.output_node().args = ({HIDDEN: results(graph)[HIDDEN]},)
    prune(graph)
    given = inputs | outputs
    read = {node.target: given[node.target] if node.users else () for node in graph.find_nodes(op="placeholder")}
    expected = Reference(graph, source, options).run({name: torch.tensor(array) for name, array in read.items()})
    errors = relative_error(*(np.asarray(states[HIDDEN]).reshape(len(tokens), -1) for states in (outputs, expected)))
    limit = TOLERANCES[product_precision(options)].layer
    wrong = np.flatnonzero(errors > limit).tolist()
    return [
        Mismatch(HIDDEN, HIDDEN, 0, at, None, [], float(errors[at]), limit, len(wrong), float(errors.max()))
        for at in wrong[:1]
    ]
