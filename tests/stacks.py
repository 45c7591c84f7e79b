"""Random legal models with odd sizes. The options come from the blocks' dataclasses, so a new block joins by itself."""

from dataclasses import replace

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from archc.blocks import Compressed, Dsa
from archc.blocks.base import Block, FeedForward, Mixer, Sublayer
from archc.blocks.heads import Assistant
from archc.blocks.mixers.attention import Attention
from archc.blocks.model import Layer, Model
from archc.blocks.residual import Additive, Residual
from archc.grammar.limits import excesses
from archc.grammar.registry import kinds_of
from archc.grammar.schema import options_of

MIXERS = list(kinds_of(Mixer).values())

# Options that are not named here are widths, or gains near 1.
WIDTHS = (7, 10, 12, 18, 21, 33)
GAINS = (0.5, 0.75, 1.25, 1.7)
CHOICES = {
    ("heads", "value_heads"): (1, 2, 3, 4, 6),
    ("kv_heads", "key_heads", "out_groups", "groups", "top_groups", "expand", "shared", "local", "streams"): (1, 2, 3),
    ("group_best",): (1, 3),
    ("head_dim",): (6, 8, 9, 12, 20, 34),
    ("rope_dim",): (0, 6, 8, 9, 12, 20, 34),
    ("channels",): (2, 4, 6),
    ("window", "chunk", "every", "original"): (1, 2, 5, 9, 13, 17),
    ("top", "rate", "pool", "block", "rounds", "conv", "taps", "state", "step_rank"): (1, 2, 3, 5, 7),
    ("order",): (2, 3, 5),
    ("stop", "pad"): (0, 1, 60),
    ("candidates", "candidate_block"): (1, 2, 4),
    ("experts",): (1, 3, 4, 6, 9, 12),
    ("active",): (1, 2, 3),
    ("vocab",): (61, 97, 130),
    ("width",): (22, 33, 40, 57),
    ("context",): (256, 301),
    ("theta",): (50.0, 1e4, 1e6),
    ("fraction",): (0.25, 0.34, 0.5, 1.0),
    ("factor", "high", "beta_fast"): (2.0, 4.0, 32.0),
    ("eps", "norm_eps", "latent_eps", "post_norm_eps", "expert_norm_eps", "write_eps", "renormalize_eps"): (
        1e-6,
        1e-5,
        1e-3,
    ),
    ("scale", "gain"): (0.1, 0.3, 1.1),
}
CHANCE = {"lookup": 0.15, "kv_conv": 0.15}  # that an option is given; these are as much work as a layer
BY_OPTION = {name: values for names, values in CHOICES.items() for name in names}


def seeded(examples):
    """Settings for a property test that runs the same examples every time."""
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def stacks(large=False):
    """A hypothesis strategy of legal models: small enough to build at full size, or `large`."""
    return st.randoms(use_true_random=True).map(lambda random: random_model(random, large))


def random_model(random, large=False, mixers=MIXERS, first=None):
    """A legal model of up to six layers, or forty if `large`. `random` is a `random.Random`.

    `first` is the kind of mixer that it begins with.
    """
    return _Drawer(random, large).model(mixers, first)


def problems(model):
    """What is wrong anywhere in a model."""
    parts = [*model.options().values(), *(model.blocks() if isinstance(model, Model) else ())]
    return [*model.problems(), *(it for part in parts if isinstance(part, Block) for it in problems(part))]


class _Drawer:
    def __init__(self, random, large):
        self.random, self.large = random, large
        self.unused = ()  # options that keep their defaults

    def model(self, mixers, first):
        random, residual = self.random, self.any(Residual)
        self.unused = () if isinstance(residual, Additive) else ("skip_gain", "layer_inputs", "layer_scalars")
        while True:
            kinds = [self.layer(random.choice(mixers)) for _ in range(random.randint(1, 4))]
            if first:
                kinds[0] = replace(kinds[0], mixer=self.legal(first))
            kinds += self.borrowers(kinds)
            layers = (*kinds, *random.choices(kinds, k=random.randint(0, 34 if self.large else 6 - len(kinds))))
            if model := self.block(Model, layers=layers, residual=residual):
                return self.assisted(model) or model

    def assisted(self, model):
        """Sometimes, the model with an assistant that borrows its keys and values. By chance none would fit."""
        mixers = [block for block in model.blocks() if isinstance(block, Attention)]
        if model.prediction_head or not mixers or self.random.random() > 0.2:
            return None
        first, last = (replace(mixer, shared_kv=True) for mixer in self.random.choices(mixers, k=2))
        head = self.block(Assistant, mixer=first, last_mixer=last, depth=self.random.randint(1, 3))
        return None if not head or problems(assisted := replace(model, prediction_head=head)) else assisted

    def layer(self, mixer):
        shape = self.random.random()
        return Layer(self.legal(mixer) if shape < 0.9 else None, self.any(FeedForward) if shape > 0.2 else None)

    def borrowers(self, layers):
        """Layers that share an earlier one's keys and values, or its selection. By chance they would be rare."""
        mixer = self.random.choice(layers).mixer
        changes = [{"shared_kv": True}] * hasattr(mixer, "shared_kv")
        if getattr(mixer, "index", None) and mixer.index.keyword in ("dsa", "qsa"):
            changes.append({"index": kinds_of(Block)["reuse"]()})
        if getattr(mixer, "candidates", None):
            changes.append({"candidates": None, "candidate_block": None, "confined": True})
        borrowing = (replace(mixer, **change) for change in changes)
        return [Layer(borrower, self.any(FeedForward)) for borrower in borrowing if not borrower.problems()]

    def any(self, base):
        return self.legal(self.random.choice(list(kinds_of(base).values())))

    def legal(self, kind):
        while not (block := self.block(kind)):
            pass
        return block

    def block(self, kind, **given):
        """A block whose conflicting options are put back to their defaults, or None if that does not mend it."""
        options = options_of(kind)
        chosen = [
            name for name, option in options.items() if option.required or self.random.random() < CHANCE.get(name, 0.45)
        ]
        values = {name: self.value(name, options[name]) for name in chosen if name not in (*given, *self.unused)}
        if kind is Compressed and "index" in values:  # by chance, few indexers would suit it
            values |= {"index": replace(self.legal(Dsa), pool=None, eps=Dsa.eps), "rate": self.random.choice((1, 2, 5))}
        while faults := (block := kind(**values, **given)).problems() or list(excesses(block)):
            name = faults[0].option
            if name not in values or options[name].required:
                return None
            del values[name]
        return block

    def value(self, name, option):
        if option.holds_block:
            part = self.any(option.type)
            part = replace(part, lookup=None) if isinstance(part, Mixer) else part
            return replace(part, skip_gain=1.0, norm_after=False) if isinstance(part, Sublayer) else part
        if option.type is tuple:
            return tuple(self.random.choices(GAINS, k=3))
        if option.type in (bool, str):
            return self.random.choice([value for value in option.words.values() if value != option.default])
        value = self.random.choice(BY_OPTION.get(name, WIDTHS if option.type is int else GAINS))
        return value * self.random.choice((1, 2, 4, 16, 48)) if self.large and option.type is int else value
