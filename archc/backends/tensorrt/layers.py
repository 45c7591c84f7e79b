"""The layers that an engine ended up with, from TensorRT's listing of one to a line."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from archc.errors import ArchcError
from archc.ir.signature import NEXT

PLUGIN_KINDS = ("PluginV3", "custom_layer")
LATER_PROFILE = re.compile(r" \[profile \d+\]")  # in the names of layers and tensors, but for the first profile's


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    tensors: frozenset[str]  # that it reads or writes


def read_layers(listing: str) -> list[Layer]:
    return [
        Layer(name, kind, frozenset(re.findall(r"\{ Name: (.*?), ", LATER_PROFILE.sub("", rest))))
        for name, kind, rest in re.findall(r"^Name: (.*?), LayerType: (\w+)(.*)", listing, re.MULTILINE)
    ]


def count_kinds(layers: Iterable[Layer]) -> dict[str, int]:
    """How many layers of each kind the first profile has. A plugin's kind is its operator's name."""
    kinds = Counter[str]()
    for layer in layers:
        if not LATER_PROFILE.search(layer.name):
            operator = re.split(r"_\d", layer.name.rpartition("/")[2])[0]
            kinds[f"plugin {operator}" if layer.kind in PLUGIN_KINDS else layer.kind] += 1
    return dict(sorted(kinds.items()))


def require_state_in_plugins(layers: Sequence[Layer], state: Iterable[str]) -> None:
    """Hosts give a state's input and output one buffer, which TensorRT does not know.

    A layer of its own, such as a copy that it adds, could then read values that a plugin has already overwritten.
    """
    shared = {name + suffix for name in state for suffix in ("", NEXT)}
    remedy = "use another version of TensorRT, or --no-plugins"
    for layer in layers:
        if layer.kind not in PLUGIN_KINDS and (touched := layer.tensors & shared):
            raise ArchcError(
                f"TensorRT gave the state `{min(touched)}` to its own layer `{layer.name}`, "
                f"so the engine could not update it in place; {remedy}"
            )
    if unlisted := shared.difference(*(layer.tensors for layer in layers)):
        raise ArchcError(
            f"TensorRT's listing of the engine does not show the state `{min(unlisted)}`, "
            f"so nothing says that only plugins touch it; {remedy}"
        )
