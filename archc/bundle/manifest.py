"""What a bundle says about itself, and whether its files agree."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from hashlib import file_digest
from os import PathLike
from os.path import relpath
from pathlib import Path
from typing import Any, Self

from xxhash import xxh3_128

from archc.errors import ArchcError
from archc.file_kinds import kind_of
from archc.ir.signature import CARRY, PREVIOUS, Signature
from archc.options import Options

FORMAT = 2
READABLE = (1, 2)  # the graph of an ONNX target in format 1 has no `slots`
MANIFEST = "manifest.json"
ARCH = "model.arch"
TOKENIZER = "tokenizer.json"
HEAD = "head"  # the folder of a prediction head, which is a bundle of its own
IMPORTANCE = "importance.safetensors"  # steered the rounding to int4; only the verifier reads it
SHARD = "weights-"  # begins the name of a file of weights, which loading does not hash


@dataclass(frozen=True)
class Origin:
    """Where the weights came from. A graph without weights has neither a seed nor a checkpoint."""

    seed: int | None = None
    checkpoint: str | None = None  # an absolute path or a hub id
    fingerprint: str | None = None  # of the checkpoint, with its adapter if it has one
    adapter: str | None = None  # an absolute path or a hub id
    adapter_fingerprint: str | None = None
    adapter_apart: bool = False  # False where the adapter was merged into the weights before they were rounded


@dataclass(frozen=True)
class Text:
    """What generation needs besides the tokenizer."""

    chat_template: str | None
    special_tokens: dict[str, str]  # the template's variables, such as bos_token
    stop_ids: list[int]
    tool_template: str | None = None  # takes the chat template's place when there are tools
    split_special_tokens: bool = False  # their spellings in a prompt are ordinary text
    sampling: dict[str, float] = field(default_factory=dict)  # from generation_config.json


@dataclass(frozen=True)
class File:
    bytes: int
    xxh128: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(path.stat().st_size, file_digest(file, xxh3_128).hexdigest())


@dataclass(frozen=True, kw_only=True)
class Bundle:
    path: Path
    name: str
    miniature: bool
    options: Options
    weights: Origin
    signature: Signature
    details: dict[str, Any] = field(default_factory=dict)  # the target's own
    text: Text | None = None
    stages: dict[str, File] = field(default_factory=dict)  # the folder and manifest of each, in order
    ranks: dict[str, File] = field(default_factory=dict)  # likewise, of the tensor-parallel ranks of one stage
    files: dict[str, File] = field(default_factory=dict)
    checksum: str = ""  # of the manifest as it was saved, and so of everything in the bundle

    @property
    def arch_path(self) -> Path:
        return self.path / ARCH

    @property
    def parts(self) -> dict[str, File]:
        """The bundles inside this one: its stages or its ranks."""
        return self.stages | self.ranks

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        """Read the manifest, and check the size of every file and the hash of all but the weights."""
        bundle = cls.read(Path(path))
        for name, file in bundle.files.items():
            bundle._check(name, file, hashed=not Path(name).name.startswith(SHARD))
        return bundle

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the manifest alone."""
        if not (path / MANIFEST).is_file():
            why = f"it has no {MANIFEST}" if path.exists() else "no such folder"
            if path.is_file() and (path.parent / MANIFEST).is_file():
                why = f"name its folder, {path.parent}"
            elif kind := kind_of(path):
                why = f"it is {kind.description}"
            raise ArchcError(f"{path} is not a bundle: {why}")
        try:
            data = json.loads((path / MANIFEST).read_bytes())
            if (format := data.pop("format")) not in READABLE:
                raise ArchcError(
                    f"{path} has bundle format {format}, but this archc reads formats up to {FORMAT}; "
                    "use a newer archc, or build it again"
                )
            if (checksum := data.pop("checksum")) != _checksum(data):
                raise ValueError("its checksum is wrong")
            options: Any = {key: tuple(x) if isinstance(x, list) else x for key, x in data["options"].items()}
            data |= {
                "options": Options(**options),
                "weights": Origin(**data["weights"]),
                "signature": Signature.from_json(data["signature"]),
                "text": data["text"] and Text(**data["text"]),
            }
            data.setdefault("ranks", {})
            for key in ("stages", "ranks", "files"):
                data[key] = {name: File(**file) for name, file in data[key].items()}
            bundle = cls(path=path, checksum=checksum, **data)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ArchcError(f"{path / MANIFEST} is damaged, or is not archc's: {error}") from None
        for name in (*bundle.files, *bundle.parts):
            if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
                raise bundle._damaged(f"its manifest lists {name!r}, which is not inside it")
        return bundle

    def save(self, known: Mapping[str, File]) -> Self:
        """List the files in the folder and write the manifest. `known` has those that are hashed already."""
        paths = {path.relative_to(self.path): path for path in sorted(self.path.rglob("*")) if path.is_file()}
        own = {name.as_posix(): path for name, path in paths.items() if name.parts[0] not in self.parts}
        saved = replace(self, files={name: known.get(name) or File.of(path) for name, path in own.items()})
        data = {key: value for key, value in asdict(saved).items() if key not in ("path", "checksum")}
        checksum = _checksum(json.loads(json.dumps(data)))
        data = {"format": FORMAT, "checksum": checksum} | data
        (self.path / MANIFEST).write_text(json.dumps(data, indent=1) + "\n")
        return replace(saved, checksum=checksum)

    def content(self, name: str) -> bytes:
        """One of this build's files. It is an error if the folder now holds another."""
        content = (self.path / name).read_bytes() if (self.path / name).is_file() else b""
        if xxh3_128(content).hexdigest() != self.files[name].xxh128:
            self.require_unchanged()
            raise self._damaged(f"{name} does not match its hash")
        return content

    def require_unchanged(self) -> None:
        """Call after reading the folder's files, to know that they were all of this build."""
        if self.read(self.path).checksum != self.checksum:
            raise ArchcError(f"{self.path} was built again while it was in use; try again")

    def require_whole(self) -> None:
        names = self.signature.inputs | self.signature.outputs
        if PREVIOUS in names:
            raise ArchcError(f"{self.path} is a model's prediction head; name the folder that holds it")
        if "rank" in self.details:
            raise ArchcError(f"{self.path} is one rank of a model; name the folder that holds all the ranks")
        if any(name.startswith(CARRY) for name in names):
            raise ArchcError(f"{self.path} is one stage of a model; name the folder that holds all the stages")

    def stage(self, index: int) -> Self:
        """Open one stage. The others' folders need not be there."""
        return self.part(list(self.stages)[index])

    def rank(self, index: int) -> Self:
        """Open one rank. The others' folders need not be there."""
        return self.part(list(self.ranks)[index])

    def part(self, name: str) -> Self:
        """Open a stage or a rank by the name of its folder."""
        folder = self.folder_of(name)
        self._check(relpath(folder / MANIFEST, self.path), self.parts[name], hashed=True)
        return self.open(folder)

    def folder_of(self, name: str) -> Path:
        """Of a stage or a rank. A prediction head's ranks lie in those of its model, whose weights they share."""
        return self.path.parent / name / HEAD if PREVIOUS in self.signature.inputs else self.path / name

    def head(self) -> Self | None:
        """The prediction head, if there is one. Its files are listed here too, so opening this bundle checked them."""
        return self.read(self.path / HEAD) if f"{HEAD}/{MANIFEST}" in self.files else None

    def check_hashes(self) -> None:
        """Hash every file, the weights too, here and in each stage or rank whose folder is here."""
        for name, file in self.files.items():
            self._check(name, file, hashed=True)
        for name in self.parts:
            if self.folder_of(name).exists():
                self.part(name).check_hashes()

    def contents(self) -> Iterator[Path]:
        """Every file that archc wrote here."""
        yield from (self.path / name for name in (MANIFEST, *self.files))
        for name in self.parts:
            if (self.path / name / MANIFEST).exists():
                yield from self.read(self.path / name).contents()

    def _check(self, name: str, file: File, *, hashed: bool) -> None:
        path = self.path / name
        if not path.is_file():
            raise self._damaged(f"{name} is missing")
        if (size := path.stat().st_size) != file.bytes:
            raise self._damaged(f"{name} has {size} bytes and should have {file.bytes}")
        if hashed and File.of(path) != file:
            raise self._damaged(f"{name} does not match its hash")

    def _damaged(self, how: str) -> ArchcError:
        return ArchcError(f"the bundle {self.path} is damaged: {how}; copy or build it again")


def graph_path(folder: Path, details: Mapping[str, Any], usual: str) -> Path:
    """A graph's file. A prediction head's lies in its model's folder, beside the weights that the two share."""
    return folder.parent / details["graph"] if "graph" in details else folder / usual


def _checksum(data: dict[str, Any]) -> str:
    """Of the content, whatever its spacing. Runners size their buffers by the manifest, so damage to it matters."""
    return xxh3_128(json.dumps(data, sort_keys=True).encode()).hexdigest()
