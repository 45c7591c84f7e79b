"""An adapter's tensors, sorted by what each does to the base's tensor of the same name."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from archc.checkpoints.adapters.config import ADAPTER_CONFIG, read_adapter_config
from archc.checkpoints.config.importer import MOST_BYTES
from archc.checkpoints.config.keys import read_json
from archc.checkpoints.tensors import shards
from archc.checkpoints.tensors.buffers import TOWERS
from archc.checkpoints.tensors.inventory import bare
from archc.checkpoints.tensors.shards import ADAPTER_WEIGHTS, Entry
from archc.checkpoints.tensors.stored import FLOATS, Stored, some_columns
from archc.errors import ArchcError
from archc.ir.types import Shape

PREFIX = "base_model.model."
FACTOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.)")


@dataclass(frozen=True)
class Delta(Stored):
    """scale * B A, whose `entry` is A. For a stack, A is [experts * rank, inputs] and B [outputs, rank * experts]."""

    b: Entry
    scale: float
    stack: Shape = ()
    transposed: bool = False  # each product is

    @property
    def shape(self) -> Shape:
        sides = self.b.shape[0], self.entry.shape[1]
        return *self.stack, *(sides[::-1] if self.transposed else sides)

    def rows(self, width: int, start: int, stop: int, columns: range | None = None) -> Tensor:
        (count,), height = self.stack or (1,), self.shape[-2]
        rank, pieces = self.entry.shape[0] // count, []
        for matrix in range(start // height, (stop - 1) // height + 1):
            first, end = max(start - matrix * height, 0), min(stop - matrix * height, height)
            of_b = range(matrix, count * rank, count)
            of_a = self.entry.shape[1], matrix * rank, (matrix + 1) * rank
            if self.transposed:
                left = Stored(self.entry).rows(*of_a, range(first, end)).T
                right = Stored(self.b).rows(count * rank, 0, width, of_b).T
            else:
                left, right = Stored(self.b).rows(count * rank, first, end, of_b), Stored(self.entry).rows(*of_a)
            pieces.append(self.scale * (left.float() @ some_columns(right, columns).float()))
        return torch.cat(pieces)


class Adapter:
    """Its tables are by the bare names of the base's tensors."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, read_adapter_config(folder)
        self.entries = shards.entries(_weights(folder))
        self.deltas: dict[str, Delta] = {}
        self.magnitudes: dict[str, Stored] = {}  # DoRA's length of each row
        self.saved: dict[str, Stored] = {}  # tensors that replace the base's, and whatever is tied to those
        self.copies: dict[str, Stored] = {}  # tensors that replace only the one module's
        self.stacks: dict[str, list[tuple[str, Entry, Entry]]] = defaultdict(list)  # (module, A, B) of its experts
        self.skipped: Counter[str] = Counter()
        self.problems: list[str] = []
        factors: dict[str, dict[str, Entry]] = defaultdict(dict)
        for entry in self.entries.values():
            name = entry.name.removeprefix(PREFIX)
            if tower := next((tower for tower, pattern in TOWERS.items() if re.match(pattern, bare(name))), None):
                self.skipped[f"the adapter of {tower}"] += 1
            elif entry.dtype not in FLOATS or 0 in entry.shape:
                self.problems.append(f"`{entry.name}` is {entry.dtype} {list(entry.shape)}, which archc does not merge")
            elif match := FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = entry
            else:
                is_copy = self.config.copies(name) and ".original_module." not in name
                (self.copies if is_copy else self.saved)[bare(WRAPPER.sub("", name))] = Stored(entry)
        for module, parts in factors.items():
            self._add(module, parts)

    def delta(self, module: str, a: Entry, b: Entry, stack: Shape = (), *, transposed: bool = False) -> Delta:
        """Reports factors whose rank is not the config's, since the scale depends on it."""
        rank = self.config.rank(module) * (stack[0] if stack else 1)
        if not a.shape[0] == b.shape[1] == rank:
            raise ArchcError(
                f"`{a.name}` is {list(a.shape)} and `{b.name}` is {list(b.shape)}, "
                f"but {self.folder / ADAPTER_CONFIG} gives them a rank of {self.config.rank(module)}"
            )
        return Delta(a, b, self.config.scale(module), stack, transposed)

    def fingerprint(self) -> str:
        """Of the tensors, and of the settings that say what they mean."""
        settings = read_json(self.folder / ADAPTER_CONFIG, MOST_BYTES)
        meaning = {key: settings[key] for key in settings.keys() - {"base_model_name_or_path", "revision"}}
        return sha256((json.dumps(meaning, sort_keys=True) + shards.fingerprint(self.entries)).encode()).hexdigest()

    def _add(self, module: str, parts: dict[str, Entry]) -> None:
        embedding = "embedding_A" in parts or "embedding_B" in parts
        needed = ["embedding_A", "embedding_B"] if embedding else ["A", "B", *["magnitude_vector"] * self.config.dora]
        if embedding and self.config.dora:
            self.problems.append(f"`{module}` is an embedding, for which archc does not implement `use_dora`")
        elif parts.keys() != set(needed) or any(len(parts[it].shape) != 2 for it in needed[:2]):
            names = ", ".join(f"`lora_{it}`" for it in needed)
            self.problems.append(f"`{module}` must have exactly {names}, the first two of them matrices")
        elif self.config.has_parameters and (owner := WRAPPER.sub("", f"{module}.")[:-1]).endswith(".experts"):
            self.stacks[bare(owner)].append((owner, parts["A"], parts["B"]))
        elif not (self.config.adapts(module) or (self.config.keeps_ties and not re.search(r"\.\d+\.", module))):
            self.problems.append(f"`{module}` has factors, but is not among the modules that the config targets")
        else:
            name = f"{bare(module)}.weight"
            self.deltas[name] = self.delta(module, parts[needed[0]], parts[needed[1]], transposed=embedding)
            if self.config.dora:
                self.magnitudes[name] = Stored(parts["magnitude_vector"])


def _weights(folder: Path) -> Path:
    if (path := folder / ADAPTER_WEIGHTS).exists():
        return path
    if path.with_suffix(".bin").exists():
        raise ArchcError(f"{folder} holds only a pickled adapter, which can run code; convert it to safetensors")
    raise ArchcError(f"{folder} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}")
