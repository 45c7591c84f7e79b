"""Dense and routed feed-forward blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from archc.blocks.activation import Activation, SwiGlu
from archc.blocks.base import FeedForward, Hidden, Mini, Problem, must_divide
from archc.blocks.parts import project
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.experts import expert_linear, experts
from archc.plugins.tokenwise import embed


@dataclass(frozen=True, kw_only=True)
class Scalable(FeedForward):
    """A block whose result may be multiplied by a learned number, or by one for each channel as a norm's is."""

    learned_gain: Literal["scalar", "channels"] | None = None

    def _scaled(self, g: Builder, y: Value) -> Value:
        if self.learned_gain == "channels":
            return y * g.gain("gain", *y.shape)
        return y * g.weight("gain", 1, mean=1.0) if self.learned_gain else y


@dataclass(frozen=True, kw_only=True)
class Mlp(Scalable):
    """down(activation(gate x, up x))."""

    keyword = "mlp"

    width: Hidden
    activation: Activation = field(default=SwiGlu())
    bias: bool = False
    gate_gain: float = 1.0  # multiplies the gate's projection

    def conflicts(self) -> Iterator[Problem]:
        if self.gate_gain != 1 and "gate" not in self.activation.inputs:
            yield Problem("gate_gain", "needs an activation with a gate")

    def lower(self, g: Builder, x: Value) -> Value:
        gains = {"gate": self.gate_gain, "up": 1.0}
        projections = (project(g, name, x, self.width, bias=self.bias) * gains[name] for name in self.activation.inputs)
        return self._scaled(g, project(g, "down", self.activation.lower(*projections), *x.shape, bias=self.bias))


@dataclass(frozen=True, kw_only=True)
class Moe(Scalable):
    """Each token goes to `active` of the `experts`, and to the shared expert if there is one."""

    keyword = "moe"

    experts: int
    active: int
    width: Annotated[int, Mini(64)]
    activation: Activation = field(default=SwiGlu())
    bias: bool = False  # on every expert's projections
    score: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    logit_bias: bool = False  # added to the router's logits, so that it changes the weights too
    logit_gain: float = 1.0  # multiplies the router's logits
    logit_cap: float | None = None  # after that, a logit z becomes cap * tanh(z / cap)
    router_bias: bool = False  # added to the scores for choosing, and not for weighing
    groups: int = 1
    top_groups: int = 1  # choose within this many groups
    group_best: Annotated[int, Mini(2)] = 2  # a group ranks by the sum of this many of its best scores
    hashed: bool = False  # a table indexed by the token chooses the experts
    renormalize: bool = True
    renormalize_eps: float = 1e-20  # added to the sum
    scale: float = 1.0
    expert_scales: bool = False  # a learned factor for each expert
    weigh_input: bool = False  # an expert's weight multiplies its input, and not its output
    expert_norm_eps: float | None = None  # each expert's result e becomes rms(w * e), with one w for all
    shared: Annotated[int, Mini(2)] = 0  # shared experts, which act as one of `shared * width`
    shared_width: Annotated[int | None, Mini(96)] = None  # that width, if it is no multiple of `width`
    shared_activation: Activation | None = None  # `activation` by default
    shared_gate: bool = False  # the shared expert's output is multiplied by sigmoid(w . x)
    shared_scored: bool = False  # the router weighs each shared expert too, as one that is always chosen
    latent: Annotated[int | None, Mini(64)] = None  # routed experts work in this width
    latent_norm: bool = False
    latent_input_norm: bool = False

    def conflicts(self) -> Iterator[Problem]:
        yield from must_divide(self, "groups", "experts")
        if self.top_groups > self.groups:
            yield Problem("top_groups", f"must be at most `groups` ({self.groups})")
        elif self.active > (eligible := self.experts // self.groups * self.top_groups):
            yield Problem("active", f"must be at most the {eligible} experts that a token can choose from")
        if self.groups > 1 and self.experts < self.group_best * self.groups:
            yield Problem("groups", f"must leave at least `group_best` ({self.group_best}) experts in each")
        if self.hashed and (self.router_bias or self.groups > 1):
            yield Problem("hashed", "leaves nothing for `router_bias` or `groups` to choose")
        if self.shared and self.shared_width:
            yield Problem("shared_width", "cannot be combined with `shared`")
        for name in ("shared_gate", "shared_activation"):
            if getattr(self, name) and not (self.shared or self.shared_width):
                yield Problem(name, "needs a shared expert")
        for option, needed in (("latent_norm", "latent"), ("latent_input_norm", "latent"), ("shared_scored", "shared")):
            if getattr(self, option) and not getattr(self, needed):
                yield Problem(option, f"needs `{needed}`")
        if self.expert_norm_eps and self.weigh_input:
            yield Problem("expert_norm_eps", "cannot be combined with `weigh_input`")

    def miniature(self) -> Self:
        groups = min(self.groups, 4)
        size = min(self.experts // self.groups, 8 if groups == 1 else 4)
        top_groups = groups if self.top_groups == self.groups else min(self.top_groups, 2)
        active = min(self.active, 3, size * top_groups)
        return replace(super().miniature(), experts=groups * size, groups=groups, top_groups=top_groups, active=active)

    def lower(self, g: Builder, x: Value, router_input: Value | None = None) -> Value:
        ids, shares, shared_shares = self._route(g, router_input or x)
        inner = project(g, "latent_down", x, self.latent) if self.latent else x
        y = self._routed(g, g.norm("latent_input_norm", inner) if self.latent_input_norm else inner, ids, shares)
        if self.latent:
            y = project(g, "latent_up", g.norm("latent_norm", y) if self.latent_norm else y, *x.shape)
        if self.shared or self.shared_width:
            with g.scope("shared"):
                shared = self._shared(g, x, shared_shares)
            if self.shared_gate:
                shared = shared * project(g, "shared_gate", x, 1, role="exact").apply("sigmoid")
            y = y + shared
        return self._scaled(g, y)

    def _shared(self, g: Builder, x: Value, shares: Value | None) -> Value:
        activation = self.shared_activation or self.activation
        if shares is None:
            width = self.shared_width or self.shared * self.width
            return Mlp(width=width, activation=activation, bias=self.bias).lower(g, x)
        stack = Moe(experts=self.shared, active=self.shared, width=self.width, activation=activation, bias=self.bias)
        everyone = ops.choose(shares, self.shared)
        return stack._routed(g, x, everyone, ops.take(shares, everyone))

    def _route(self, g: Builder, x: Value) -> tuple[Value, Value, Value | None]:
        """The chosen experts, their weights, and the shared experts' weights if the router scores those."""
        rows = self.experts + self.shared * self.shared_scored
        logits = project(g, "router", x, rows, role="exact")
        if self.logit_bias:
            logits = logits + g.weight("logit_bias", rows)
        logits = (logits * self.logit_gain).soft_cap(self.logit_cap)
        match self.score:
            case "softmax":
                scores = ops.softmax(logits)
            case "sigmoid":
                scores = logits.apply("sigmoid")
            case "sqrt_softplus":
                scores = logits.apply("softplus").apply("sqrt")
        shared = None
        if self.shared_scored:
            (scores, shared), logits = scores.split(self.experts, self.shared), ops.narrow(logits, -1, 0, self.experts)
        if self.router_bias:
            ids = self._choose(g, scores + g.weight("router_bias", self.experts, spread=0.05, buffer=True))
        else:
            # Logits rank as scores do, and cannot saturate into a tie.
            ids = self._choose(g, scores if self.groups > 1 else logits)
        shares = ops.take(scores, ids)
        if self.renormalize:
            total = ops.total(shares) + (ops.total(shared) if shared else 0) + self.renormalize_eps
            shares, shared = shares / total, shared and shared / total
        if self.expert_scales:
            shares = shares * ops.take(g.weight("expert_scales", self.experts, mean=1.0), ids)
        return ids, shares * self.scale, shared and shared * self.scale

    def _choose(self, g: Builder, scores: Value) -> Value:
        if self.hashed:
            table = g.weight("table", g.vocab, self.active, role="ids", spread=self.experts, used=0, buffer=True)
            return g.tap("experts", embed(g.ids, table))
        among = None
        if self.top_groups < self.groups:
            grouped = scores.reshape(self.groups, -1)
            merit = ops.total(ops.take(grouped, ops.choose(grouped, self.group_best))).flatten()
            among = g.tap("groups", ops.choose(merit, self.top_groups))
        return g.tap("experts", ops.choose(scores, self.active, among, self.groups))

    def _routed(self, g: Builder, x: Value, ids: Value, shares: Value) -> Value:
        shapes = dict.fromkeys(self.activation.inputs, (self.width, x.shape[0])) | {"down": (x.shape[0], self.width)}
        used = self.active / self.experts
        weights: dict[str, Value | None] = {"gate": None}
        for name, (outputs, inputs) in shapes.items():
            weights[name] = g.matrix(f"experts.{name}", self.experts, outputs, inputs, used=used)
            if self.bias:
                weights[f"{name}_bias"] = g.weight(f"experts.{name}_bias", self.experts, outputs, used=used)
        if self.expert_norm_eps:
            results = self._results(x, ids, weights) * g.gain("expert_norm", *x.shape)
            return ops.mix(shares.reshape(-1, 1), ops.rms(results, self.expert_norm_eps)).flatten()
        activation = g.recorder.trace(self.activation.lower, *[x.type.shaped(self.width)] * len(self.activation.inputs))
        return experts(x, ids, shares, activation=activation, weigh_input=self.weigh_input, **weights)

    def _results(self, x: Value, ids: Value, weights: dict[str, Any]) -> Value:
        """[active, width]: the chosen experts' results apart, where `experts` gives only their weighted sum."""

        def product(name: str, vectors: Value) -> Value:
            y = expert_linear(vectors, ids, weights[name])
            return y + embed(ids, weights[f"{name}_bias"]) if self.bias else y

        return product("down", self.activation.lower(*(product(name, x) for name in self.activation.inputs)))


@dataclass(frozen=True, kw_only=True)
class Dual(FeedForward):
    """A dense and a routed block side by side, each normed before and after. The router has its own norm too."""

    keyword = "dual"

    dense: Mlp
    routed: Moe

    def conflicts(self) -> Iterator[Problem]:
        for name, part in (("dense", self.dense), ("routed", self.routed)):
            if (part.skip_gain, part.branch_gain, part.norm_after) != (1, 1, False):
                yield Problem(name, "cannot have a `skip_gain`, `branch_gain` or `norm_after` of its own")

    def branch(self, g: Builder, x: Value, unweighted: Value) -> Value:
        with g.scope("dense"):
            dense = g.norm("post_norm", self.dense.lower(g, x))
        with g.scope("routed"):
            router_input = unweighted * g.weight("router_norm", *x.shape, mean=1.0) * x.shape[0] ** -0.5
            routed = self.routed.lower(g, unweighted * g.gain("pre_norm", *x.shape), router_input)
            return dense + g.norm("post_norm", routed)
