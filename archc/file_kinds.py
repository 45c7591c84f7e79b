"""Saying what a file is, when it is given where another kind is wanted."""

import re
from pathlib import Path
from typing import NamedTuple

from archc.errors import ArchcError


class Kind(NamedTuple):
    start: bytes  # a regular expression for the first bytes of such a file
    suffixes: tuple[str, ...]  # by which to look for one in a folder
    description: str  # with what to do instead


ORIGINAL = "the checkpoint that it was made from: a folder or a hub id with a config.json and safetensors"
GGUF = Kind(rb"GGUF", (".gguf",), f"a GGUF file, llama.cpp's format, which archc does not read; build {ORIGINAL}")
SAFETENSORS = Kind(
    rb".{4}\0{4}\{",
    (".safetensors",),
    "a safetensors file, which holds weights but no architecture; "
    "build a folder that has its config.json too, or give it as --weights to a .arch file or a config.json",
)
PICKLE = Kind(
    rb"\x80[\x02-\x05]|PK\x03\x04.*/data\.pkl",  # a bare pickle, or the archive that `torch.save` writes
    (".bin", ".pt", ".pth", ".ckpt", ".pkl"),
    "a file of pickled weights, which can run code and which archc never loads; convert them to safetensors",
)
ONNX = Kind(
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]",  # the IR's version, and the tag of one of the next fields
    (".onnx",),
    f"an ONNX graph, which archc can only check, with `archc verify FILE.onnx --source CHECKPOINT`; build {ORIGINAL}",
)
ENGINE = Kind(rb"ftrt", (".engine", ".plan"), f"a TensorRT engine; build {ORIGINAL}")
KINDS = (
    GGUF,
    SAFETENSORS,
    ONNX,
    PICKLE,
    ENGINE,
    Kind(rb"\x89HDF", (".h5",), f"an HDF5 file, which archc does not read; build {ORIGINAL}"),
    Kind(rb"PK\x03\x04|\x1f\x8b", (), "an archive; unpack it, and name what it holds"),
    Kind(
        rb"version https://git-lfs\.",
        (),
        "a Git LFS pointer, and not the file that it stands for; fetch that with `git lfs pull`",
    ),
)


def kind_of(path: Path) -> Kind | None:
    """None for a text file, and for anything that is not a plain file: reading a pipe would use it up."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(512)
    except OSError:  # whoever goes on to read it reports that
        return None
    return next((kind for kind in KINDS if re.match(kind.start, start, re.DOTALL)), None)


def refuse_foreign(path: Path, *wanted: Kind) -> None:
    """Raise if this file, or a file of weights in this folder, is of a known kind other than those wanted."""
    files = [path]
    if path.is_dir():
        files = [file for kind in KINDS for suffix in kind.suffixes for file in sorted(path.glob(f"*{suffix}"))]
    for file in files:
        if (kind := kind_of(file)) and kind not in wanted:
            raise ArchcError(f"{file} is {kind.description}")
