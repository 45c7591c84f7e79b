"""Which files make up an export, given one of them or their folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from archc.bundle.manifest import ARCH, MANIFEST
from archc.checkpoints.config.importer import CONFIG, MOST_BYTES
from archc.checkpoints.config.keys import read_json
from archc.errors import ArchcError
from archc.file_kinds import ENGINE, ONNX, refuse_foreign
from archc.verification.foreign.engine import EngineSession
from archc.verification.foreign.sessions import OnnxSession, Session

GENAI_CONFIG = "genai_config.json"
SUFFIXES = (*ONNX.suffixes, *ENGINE.suffixes, ".trt")
# The graph for the first call and the one for the rest, as transformers and optimum name them.
PAIRS = (("prefill", "decode"), ("decoder_model", "decoder_with_past_model"))
USUAL = ("model", "decoder_model_merged", *(first for first, _ in PAIRS))  # in a folder, the first that is there
DECODER, EMBEDDER = "decoder_model_merged", "embed_tokens"  # transformers.js has these two, with one ending


@dataclass(frozen=True)
class Export:
    files: list[Path]  # one, or a pair
    embedder: Path | None  # the graph that makes `inputs_embeds`
    config: dict[str, Any]  # of the text model, if the export has one
    others: list[str]  # the folder's graphs that are left out

    @property
    def name(self) -> str:
        return " and ".join(file.name for file in self.files)


def is_export(path: Path) -> bool:
    """Whether it is a graph or an engine, or a folder that has some and is no bundle."""
    if not path.is_dir():
        return path.suffix.lower() in SUFFIXES
    return not any((path / name).exists() for name in (MANIFEST, ARCH)) and bool(_graphs(path))


def find_export(path: Path) -> Export:
    folder = path if path.is_dir() else path.parent
    genai = _section(_config(folder / GENAI_CONFIG), "model")
    file = _main_graph(path, genai) if path.is_dir() else path
    if not file.is_file():
        raise ArchcError(f"{file}: no such file")
    refuse_foreign(file, ONNX, ENGINE)
    files = _pair(file)
    embedder = _named(folder, genai, "embedding") or file.with_stem(EMBEDDER + _ending(file.stem, DECODER, "model"))
    config = _config(folder / CONFIG) or (_config(folder.parent / CONFIG) if folder.name == "onnx" else {})
    others = [graph.name for graph in _graphs(path) if graph not in (*files, embedder)] if path.is_dir() else []
    text = _section(config, "text_config") or config or genai | _section(genai, "decoder")
    return Export(files, embedder if embedder.is_file() else None, text, others)


def open_session(path: Path, device: str | None) -> Session:
    if not path.stat().st_size:
        raise ArchcError(f"{path} is empty")
    return (OnnxSession if path.suffix.lower() in ONNX.suffixes else EngineSession)(path, device)


def _graphs(folder: Path) -> list[Path]:
    """transformers.js keeps them in a folder of their own."""
    return sorted(file for pattern in ("*", "onnx/*") for file in folder.glob(pattern) if file.suffix in SUFFIXES)


def _main_graph(folder: Path, genai: dict[str, Any]) -> Path:
    if named := _named(folder, genai, "decoder"):
        return named
    graphs = _graphs(folder)
    decoders = [graph for graph in graphs if not graph.stem.startswith(EMBEDDER)]
    usual = [graph for stem in USUAL for suffix in SUFFIXES for graph in graphs if graph.name == stem + suffix]
    if not usual and len(decoders) != 1:
        raise ArchcError(f"name one of the graphs in {folder}: {', '.join(graph.name for graph in graphs)}")
    return (usual or decoders)[0]


def _pair(file: Path) -> list[Path]:
    for stems in PAIRS:
        pair = [file.with_stem(stem + _ending(file.stem, *stems)) for stem in stems]
        if file in pair and all(half.is_file() for half in pair):
            return pair
    return [file]


def _ending(stem: str, *starts: str) -> str:
    """Such as `_q4`."""
    return next((stem.removeprefix(start) for start in starts if stem.startswith(start)), "")


def _named(folder: Path, genai: dict[str, Any], part: str) -> Path | None:
    return folder / name if isinstance(name := _section(genai, part).get("filename"), str) else None


def _config(path: Path) -> dict[str, Any]:
    return read_json(path, MOST_BYTES) if path.is_file() else {}


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := config.get(key), dict) else {}
