"""An adapter's tensors, sorted by what each does to the base's tensor of the same name."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from hashlib import sha256
from itertools import pairwise
from math import prod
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
TOKEN_ROWS = re.compile(r"(.*)\.token_adapter\.trainable_tokens_delta(?:\.default)?")
WRAPPER = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save(\.default)?)(?=\.)")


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

    @property
    def rank(self) -> int:
        return self.entry.shape[0] // prod(self.stack)

    def rows(self, width: int, start: int, stop: int, columns: range | None = None) -> Tensor:
        height = self.shape[-2]
        edges = [start, *range((start // height + 1) * height, stop, height), stop]
        return torch.cat([self.left(*rows) @ some_columns(self.right(rows[0]), columns) for rows in pairwise(edges)])

    def left(self, start: int, stop: int) -> Tensor:
        """[rows, rank]: the first factor of these rows, which are all of one matrix. It has the scale."""
        matrix, first = divmod(start, self.shape[-2])
        rows = range(first, first + stop - start)
        return self.scale * (self._a(matrix, rows).T if self.transposed else self._b(matrix, rows))

    def right(self, row: int) -> Tensor:
        """[rank, width]: the second factor of the matrix that has this row."""
        matrix, columns = row // self.shape[-2], range(self.shape[-1])
        return self._b(matrix, columns).T if self.transposed else self._a(matrix, columns)

    def _a(self, matrix: int, inputs: range) -> Tensor:
        first = matrix * self.rank
        return Stored(self.entry).rows(self.entry.shape[1], first, first + self.rank, inputs).float()

    def _b(self, matrix: int, outputs: range) -> Tensor:
        width = self.b.shape[1]
        return Stored(self.b).rows(width, outputs.start, outputs.stop, range(matrix, width, prod(self.stack))).float()


@dataclass(frozen=True)
class TokenRows(Stored):
    """The rows that `trainable_token_indices` replaces in an embedding or a head."""

    tokens: tuple[int, ...]


class Adapter:
    """Its tables are by the bare names of the base's tensors."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, read_adapter_config(folder)
        self.entries = shards.entries(_weights(folder))
        self.deltas: dict[str, Delta] = {}
        self.magnitudes: dict[str, Stored] = {}  # DoRA's length of each row
        self.saved: dict[str, Stored] = {}  # tensors that replace the base's, and whatever is tied to those
        self.copies: dict[str, Stored] = {}  # tensors that replace only the one module's
        self.token_rows: dict[str, TokenRows] = {}
        self.stacks: dict[str, list[tuple[str, Entry, Entry]]] = defaultdict(list)  # (module, A, B) of its experts
        self.skipped: Counter[str] = Counter()
        self.problems: list[str] = []
        factors: dict[str, dict[str, Entry]] = defaultdict(dict)
        for entry in self.entries.values():
            name = entry.name.removeprefix(PREFIX)
            if tower := next((tower for tower, pattern in TOWERS.items() if re.match(pattern, bare(name))), None):
                self.skipped[f"the adapter of {tower}"] += 1
            elif entry.dtype not in FLOATS or 0 in entry.shape:
                self.problems.append(f"`{entry.name}` is {entry.dtype} {list(entry.shape)}, which archc does not take")
            elif match := FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = entry
            elif match := TOKEN_ROWS.fullmatch(name):
                self._add_token_rows(match[1], entry)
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
        elif parts.keys() != set(needed) or any(len(parts[part].shape) != 2 for part in needed[:2]):
            names = ", ".join(f"`lora_{part}`" for part in needed)
            self.problems.append(f"`{module}` must have exactly {names}, the first two of them matrices")
        elif self.config.parameters and (owner := WRAPPER.sub("", f"{module}.")[:-1]).endswith(".experts"):
            self.stacks[bare(owner)].append((owner, parts["A"], parts["B"]))
        elif self.config.adapts_parameter(parameter := f"{module}.weight") and not (embedding or self.config.dora):
            self.deltas[bare(parameter)] = self.delta(parameter, parts["A"], parts["B"])
        elif not (self.config.adapts(module) or (self.config.keeps_ties and not re.search(r"\.\d+\.", module))):
            self.problems.append(f"`{module}` has factors, but is not among the modules that the config targets")
        else:
            name = f"{bare(module)}.weight"
            self.deltas[name] = self.delta(module, parts[needed[0]], parts[needed[1]], transposed=embedding)
            if self.config.dora:
                self.magnitudes[name] = Stored(parts["magnitude_vector"])

    def _add_token_rows(self, module: str, entry: Entry) -> None:
        tokens = self.config.trained_tokens(module)
        if len(entry.shape) != 2 or entry.shape[0] != len(tokens):
            self.problems.append(
                f"`{entry.name}` is {list(entry.shape)}, but `trainable_token_indices` has {len(tokens)} tokens for it"
            )
        else:
            self.token_rows[f"{bare(module)}.weight"] = TokenRows(entry, tuple(tokens))


def _weights(folder: Path) -> Path:
    if (path := folder / ADAPTER_WEIGHTS).exists():
        return path
    if path.with_suffix(".bin").exists():
        raise ArchcError(f"{folder} holds only a pickled adapter, which can run code; convert it to safetensors")
    raise ArchcError(f"{folder} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}")
