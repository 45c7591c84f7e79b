"""The safetensors files of a checkpoint, and where each tensor's bytes lie in them."""

import json
from hashlib import sha256
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from archc.checkpoints.config.keys import read_json
from archc.errors import ArchcError
from archc.file_kinds import PICKLE, SAFETENSORS, refuse_foreign
from archc.ir.types import Shape

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MOST_INDEX_BYTES = 2**28
SAMPLED_BYTES = 2**28  # by a fingerprint
PICKLES = PICKLE.suffixes
# Without an index, the first of these that matches is the model. Other safetensors may be an adapter or test data.
LOOSE = ("model-*.safetensors", "pytorch_model*.bin", "*.safetensors", *(f"*{suffix}" for suffix in PICKLES))


class Entry(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    shape: Shape
    path: Path
    start: int  # in the file
    size: int  # in bytes


def indexed_files(index: Path) -> list[str]:
    """The shards that an index names. Names are judged as text, since a hub cache's files are links out of it."""
    listed = read_json(index, MOST_INDEX_BYTES).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
        raise ArchcError(f"{index} needs a `weight_map` from tensors to file names")
    files = sorted(set(listed.values()))
    for name in files:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ArchcError(f"{index} points outside its folder, to {name!r}")
    return files


def holds_weights(folder: Path) -> bool:
    """Whether it has a model's weights, as the folder of an adapter alone has not."""
    patterns = ["model*.safetensors*", "pytorch_model*.bin", *["*.safetensors"] * (folder / "config.json").exists()]
    return any(file.name != ADAPTER_WEIGHTS for pattern in patterns for file in folder.glob(pattern))


def shard_files(path: Path) -> list[Path]:
    if not path.exists():
        raise ArchcError(f"{path} does not exist")
    if not path.is_dir():
        files = [path]
    elif (path / SINGLE).exists():  # before an index, which an earlier sharded save may have left
        return [path / SINGLE]
    elif (path / INDEX).exists():
        return [path / name for name in indexed_files(path / INDEX)]
    else:
        found = ([file for file in sorted(path.glob(pattern)) if file.name != ADAPTER_WEIGHTS] for pattern in LOOSE)
        files = next(filter(None, found), [])
    if not files:
        refuse_foreign(path, SAFETENSORS)
        raise ArchcError(f"{path} has no safetensors files; --size mini builds a miniature without weights")
    if files[0].suffix in PICKLES:
        raise ArchcError(f"{path} holds only pickled weights, which can run code; convert them to safetensors")
    return files


def entries(path: Path) -> dict[str, Entry]:
    """Every tensor of a folder or a file."""
    found: dict[str, Entry] = {}
    for file in shard_files(path):
        for entry in _header(file):
            if found.setdefault(entry.name, entry) is not entry:
                raise ArchcError(f"`{entry.name}` is in both {found[entry.name].path} and {file}")
    return found


def fingerprint(tensors: dict[str, Entry]) -> str:
    """A hash of every tensor's name, type, shape and values: all of a small tensor's, and samples of a large one's.

    It depends on neither the folder nor the sharding.
    """
    window = max(256, SAMPLED_BYTES // len(tensors) // 4)
    digests = []
    for path, entries in groupby(tensors.values(), lambda entry: entry.path):
        with path.open("rb", buffering=0) as file:
            for entry in entries:
                digest = sha256(repr(entry[:3]).encode())
                for offset in range(0, entry.size, max(window, entry.size // 4)):
                    file.seek(entry.start + offset)
                    digest.update(file.read(min(window, entry.size - offset)))
                digests.append(digest.digest())
    return sha256(b"".join(sorted(digests))).hexdigest()


def _header(file: Path) -> list[Entry]:
    if not file.is_file():
        raise ArchcError(f"the shard {file} is missing")
    try:
        # The library checks that the header's shapes and offsets cover the file exactly, but does not give offsets.
        with file.open("rb") as stream, safe_open(file, "numpy"):
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except SafetensorError as error:
        refuse_foreign(file, SAFETENSORS)
        raise ArchcError(f"{file} is truncated, damaged or not a safetensors file ({error})") from None
    except OSError as error:
        raise ArchcError(f"cannot read {file}: {error.strerror or error}") from None
    header.pop("__metadata__", None)
    return [
        Entry(name, record["dtype"], tuple(record["shape"]), file, 8 + length + start, stop - start)
        for name, record in header.items()
        for start, stop in [record["data_offsets"]]
    ]
