"""How the nodes of an ONNX graph depend on each other, and which of its values make up the residual stream."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import reduce
from graphlib import TopologicalSorter
from operator import or_

import onnx

from archc.verification.foreign.host import EMBEDS, IDS
from archc.verification.foreign.sessions import inner_nodes

PRODUCT = re.compile("MatMul|Gemm|Einsum|Conv|MoE|Attention")  # in the operators that no block is without
SKIP_NORM = re.compile("Skip.*Norm")  # adds its first two inputs, and gives the sum as a fourth output if asked
SIZES = ("Shape", "Size")  # these do not read their input's values


class Topology:
    """A set of nodes is an integer with a bit for each. Branches and loops count as one node.

    Every fused norm of `graph` is given the output for its sum.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            if SKIP_NORM.match(node.op_type) and not "".join(node.output[3:]):
                node.output[:] = [*[*node.output, "", ""][:3], f"{node.output[0]}/sum"]
        # Each input stands in the list as a node of its own.
        nodes = [*(onnx.helper.make_node("Input", [], [value.name]) for value in graph.input), *graph.node]
        makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
        reads = {index: {makers[name] for name in _reads(node) if name in makers} for index, node in enumerate(nodes)}
        # The file's own order is kept, unless it is not one in which the nodes can run.
        in_order = all(source < index for index, sources in reads.items() for source in sources)
        self.nodes = nodes if in_order else [nodes[index] for index in TopologicalSorter(reads).static_order()]
        self.place = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self._ancestors: list[int] = []
        for index, node in enumerate(self.nodes):
            self._ancestors.append(1 << index | (0 if node.op_type in SIZES else self.ancestors(_reads(node))))
        self._products = sum(1 << index for index, node in enumerate(self.nodes) if PRODUCT.search(node.op_type))

    def ancestors(self, values: Iterable[str]) -> int:
        """The nodes that these values are computed by."""
        return reduce(or_, (self._ancestors[self.place[name]] for name in values if name in self.place), 0)

    def activations(self) -> list[str]:
        """The values that depend on the tokens, in order."""
        tokens = self.ancestors([IDS, EMBEDS])
        return [name for name, index in self.place.items() if self._ancestors[index] & tokens]

    def stream(self, sizes: Mapping[str, int]) -> list[str]:
        """The residuals, in order: each x and x + f(x) for which f has a product. `sizes` are those of one call."""
        sums = []
        for node in self.nodes:
            fused = bool(SKIP_NORM.match(node.op_type))
            if not fused and node.op_type not in ("Add", "Sum"):
                continue
            terms, total = node.input[:2], node.output[3 if fused else 0]
            if len(terms) == 2 and total in sizes and all(sizes.get(term) == sizes[total] for term in terms):
                skip, update = sorted(terms, key=self.place.__getitem__)
                before, after = self.ancestors([skip]), self.ancestors([update])
                if before & after == before and after & ~before & self._products:
                    sums.append((skip, total))
        size = next((size for size, _ in Counter(sizes[total] for _, total in sums).most_common(1)), None)
        return sorted({name for pair in sums for name in pair if sizes[name] == size}, key=self.place.__getitem__)

    def between(self, start: str | None, ends: Iterable[str]) -> list[onnx.NodeProto]:
        """The nodes that `ends` need and `start` does not, with a fused norm that gives `start` and its norm."""
        inside = self.ancestors(ends) & ~self.ancestors([start] if start else [])
        if start and SKIP_NORM.match(self.nodes[self.place[start]].op_type):
            inside |= 1 << self.place[start]
        chosen = (node for index, node in enumerate(self.nodes) if inside >> index & 1)
        return [node for node in chosen if node.op_type not in ("Input", "Constant")]

    def multiplies(self, start: str, end: str) -> bool:
        return bool(self.ancestors([end]) & ~self.ancestors([start]) & self._products)

    def written(self, start: str, end: str, caches: Iterable[str]) -> list[str]:
        """Those of the caches that are made from `start`, before `end` is."""
        first, last = (1 << self.place[name] for name in (start, end))
        return [name for name in caches if self.ancestors([name]) & (first | last) == first]

    def mixes_tokens(self, start: str, end: str, caches: list[str]) -> bool:
        """Whether the block in between writes a cache or, in a graph that has none, looks like attention."""
        if caches:
            return bool(self.written(start, end, caches))
        operators = " ".join(node.op_type for node in self.between(start, [end]))
        return "Attention" in operators or ("Softmax" in operators and "TopK" not in operators)


def node_names(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """The products first. A node without a name goes by its output."""
    ordered = sorted(nodes, key=lambda node: not PRODUCT.search(node.op_type))
    return [node.name or node.output[0] for node in ordered]


def _reads(node: onnx.NodeProto) -> list[str]:
    return [name for reader in (node, *inner_nodes(node)) for name in reader.input]
