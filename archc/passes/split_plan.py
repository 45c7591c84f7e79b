"""Deciding which part of each value a tensor-parallel rank computes.

The decision runs backwards. A block's last product sums over its inputs, so each rank can take some of them and add up
with the others afterwards. It then needs only those inputs. Each operator's rule turns what is needed of its result
into what is needed of its operands, until that reaches the rows of the block's first matrices.
"""

from collections import defaultdict
from math import lcm
from operator import getitem
from typing import Any

from torch import fx

from archc.graph.lower import GraphRecorder, results
from archc.ir import ops
from archc.ir.op import Op, traits_of
from archc.ir.signature import LOGITS, NEXT
from archc.ir.split import Plan, Split, rule_of
from archc.ir.types import Type
from archc.plugins.cache import write_ring
from archc.plugins.tokenwise.split import unit_of

# A product that widens its input more than this many times is the end of a low-rank pair, and not worth a collective.
MOST_WIDENING = 8
WHOLE = Plan()


def plan_ranks(graph: fx.Graph, ranks: int) -> tuple[dict[fx.Node, Plan], set[fx.Node]]:
    """The plan of each call and each state, and the nodes whose value is yet to be summed over the ranks."""
    repeated: set[fx.Node] = set()
    while True:
        planner = _Planner(graph, ranks, repeated)
        if not (disputed := planner.run()):
            return planner.plans, _partial_sums(graph, planner.plans)
        assert not disputed <= repeated
        repeated |= disputed


def operands_of(node: fx.Node, plan: Plan) -> list[tuple[fx.Node, Split | None]]:
    """Each operand that the node reads, with the part of it that it takes."""
    found = []
    for name, argument in node.kwargs.items():
        split = plan.operands.get(name)
        arguments = argument if isinstance(argument, tuple) else (argument,)
        splits = split if isinstance(split, tuple) else (split,) * len(arguments)
        pairs = zip(arguments, splits, strict=True)
        if not is_unread(node, name):
            found += [(operand, split) for operand, split in pairs if isinstance(operand, fx.Node)]
    return found


def is_unread(node: fx.Node, argument: str) -> bool:
    """Whether the argument only puts two nodes in order, so that any part of it will do."""
    return node.target is write_ring and argument == "after"


class _Planner:
    def __init__(self, graph: fx.Graph, ranks: int, repeated: set[fx.Node]) -> None:
        self.graph, self.ranks, self.repeated = graph, ranks, repeated
        self.recorder = GraphRecorder(graph)
        self.plans: dict[fx.Node, Plan] = {}
        self.needs: dict[fx.Node, list[Split | None]] = defaultdict(list)
        self.products: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # by their x, those that may yet become sums
        self.inner = _inner_values(graph)

    def run(self) -> set[fx.Node]:
        """Plan every node. A state cannot be sliced or gathered, so return the users of any that would have to be."""
        for name, node in results(self.graph).items():
            if name == LOGITS:
                self.needs[node].append(Split.evenly(-1, node.meta["type"].size, self.ranks))
            elif not name.endswith(NEXT):
                self.needs[node].append(None)
        for node in reversed(self.graph.nodes):
            if node in self.products:
                self._settle_products(node)
            if node.target is getitem:
                self.needs[node.all_input_nodes[0]] += self.needs[node]
            elif node.op == "placeholder" and "state" in node.meta:
                self.plans[node] = Plan(Split.union(self.needs[node] or [None]))
            elif isinstance(node.target, Op) and not _waits_for_readers(node):
                self._plan(node, Split.union(self.needs[node] or [None]))
        return {
            user
            for node, plan in self.plans.items()
            for operand, split in operands_of(node, plan)
            if _is_state(operand) and not _can_hold(split, self.plans.get(operand, WHOLE).result)
            for user in operand.users
        }

    def _plan(self, node: Any, wanted: Split | None) -> None:
        plan = self._ruled(node, wanted)
        x = node.kwargs.get("x") if not plan and rule_of(node.target, "_summed") else None
        self.plans[node] = plan = plan or WHOLE
        if x:
            self.products[x].append(node)
        hints = {node.kwargs[name]: split for name, split in plan.gathered.items()}
        for operand, split in operands_of(node, plan):
            if operand is not x:
                self.needs[operand].append(hints.get(operand, split))
            # A ring is written after it is read, but in the parts that its readers choose.
            for writer in operand.users if _is_state(operand) else ():
                if writer.target is write_ring and writer not in self.plans:
                    self._plan(writer, split)

    def _ruled(self, node: Any, split: Split | None, suffix: str = "") -> Plan | None:
        rule = None if node in self.repeated else rule_of(node.target, suffix)
        return rule(node.target, self.ranks, split, self.recorder.arguments(node)) if rule else None

    def _settle_products(self, x: fx.Node) -> None:
        """The products whose whole result is needed become sums if x is split anyway, or if they end a block."""
        products, size = self.products[x], x.meta["type"].shape[-1]
        matrices: Any = [product.kwargs[traits_of(product).matrix] for product in products]  # type: ignore[index]
        last = [product for product, matrix in zip(products, matrices, strict=True) if _ends_block(matrix)]
        ends_block = bool(last) and x in self.inner and not self.needs[x]
        if ends_block:
            inputs = Split.evenly(-1, size, self.ranks, lcm(*(unit_of(self.recorder.value(m)) for m in matrices)))
        else:
            inputs = Split.union(self.needs[x] or [None])
        covered = inputs and inputs.axis == -1 and inputs.is_complete
        plans = [self._ruled(product, inputs, "_summed") if covered else None for product in products]
        if all(plans):
            self.plans |= {product: plan for product, plan in zip(products, plans, strict=True) if plan}
        elif ends_block:  # its quantised groups cannot be shared out, so the ranks gather x, and then its outputs
            inputs = Split.evenly(-1, size, self.ranks)
            for product in last:
                outputs = Split.evenly(-1, product.meta["type"].shape[-1], self.ranks)
                self.plans[product] = self._ruled(product, outputs) or WHOLE
        else:
            inputs = None
        self.needs[x].append(inputs)


def _is_state(node: fx.Node) -> bool:
    return isinstance(type := node.meta["type"], Type) and type.is_state


def _can_hold(read: Split | None, held: Split | None) -> bool:
    """Whether a state is read in the very parts in which it is held, and those leave none of it out."""
    return read == held and (held is None or held.is_complete)


def _waits_for_readers(node: Any) -> bool:
    return node.target is write_ring and len(node.kwargs["ring"].users) > 1


def _ends_block(matrix: fx.Node) -> bool:
    *_, outputs, inputs = matrix.meta["type"].shape
    return matrix.meta["recipe"].role in ("matrix", "sensitive") and outputs <= MOST_WIDENING * inputs


def _inner_values(graph: fx.Graph) -> set[fx.Node]:
    """Those that come from a large product of their own block, which splitting them may split too."""
    inner: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        traits, block = traits_of(node), node.meta["place"].block
        multiplies = traits.matrix and traits.multiplies and node.kwargs[traits.matrix].meta["recipe"].role != "exact"
        if multiplies or any(x in inner and x.meta["place"].block == block for x in node.all_input_nodes):
            inner.add(node)
    return inner


def _partial_sums(graph: fx.Graph, plans: dict[fx.Node, Plan]) -> set[fx.Node]:
    """Ranks add up as late as lets two sums share a collective, as a shared expert's and the routed experts' do."""
    partial: dict[fx.Node, list[fx.Node]] = {}  # with the partial sums that each is made of
    for node in graph.nodes:
        if (plan := plans.get(node)) and plan.partial:
            partial[node] = []
        elif plan is WHOLE:
            terms = [x for x in node.all_input_nodes if x in partial and len(x.users) == 1]
            if terms and _is_linear_in(node, terms):
                partial[node] = terms
    for node, terms in reversed(list(partial.items())):
        if len(terms) == 1 and not any(node in partial.get(user, ()) for user in node.users):
            del partial[node]
    return set(partial)


def _is_linear_in(node: Any, terms: list[fx.Node]) -> bool:
    """Whether applying the node to each rank's terms, and then adding up, gives the same as the other way round."""
    names = sorted(name for name, argument in node.kwargs.items() if any(argument is term for term in terms))
    if node.target is ops.binary:
        linear = {"add": [["x", "y"]], "sub": [["x", "y"]], "mul": [["x"], ["y"]], "div": [["x"]]}
        return names in linear.get(node.kwargs["fn"], [])
    if node.target is ops.mix:
        return names == ["rows"]
    return names == ["x"] and (node.target is ops.reshape or rule_of(node.target, "_summed") is not None)
