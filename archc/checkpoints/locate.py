"""Finding a checkpoint's folder, here or on the Hugging Face hub."""

import re
import shutil
from glob import escape
from pathlib import Path

from archc.checkpoints.adapters.config import ADAPTER_CONFIG
from archc.checkpoints.config.importer import CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG
from archc.checkpoints.config.keys import read_json
from archc.checkpoints.tensors.shards import ADAPTER_WEIGHTS, INDEX, MOST_INDEX_BYTES, SINGLE, indexed_files
from archc.errors import ArchcError, UnavailableError
from archc.file_kinds import GGUF

TOKENIZER_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "added_tokens.json",
    "tiktoken.model",
    "additional_chat_templates/tool_use.jinja",
)
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


def locate(source: str | Path, *, weights: bool) -> Path:
    """The folder of a checkpoint or an adapter, given itself, a file in it, or `owner/name[@revision]` on the hub.

    From the hub it fetches the config, and with `weights` the safetensors and the tokenizer. It never fetches code.
    """
    path = Path(source).expanduser()
    if path.exists():
        folder = path if path.is_dir() else path.parent
    elif path.suffix.lower() in GGUF.suffixes:  # such as `owner/name/file.gguf`
        raise ArchcError(f"{source} does not exist here, and names {GGUF.description}")
    elif (match := HUB_ID.fullmatch(str(source))) and path.suffix not in (".json", ".safetensors"):
        try:
            folder = _from_hub(match[1], match[2], weights)
        except UnavailableError as error:
            if path.parent.is_dir():  # more likely a mistyped path than a model on the hub
                raise ArchcError(str(error)) from None
            raise
    else:
        raise ArchcError(f"{source} does not exist, and is not a hub id such as `owner/name`")
    if path.suffix != ".safetensors" and not any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
        raise ArchcError(f"{source} has no {CONFIG}{_if_gguf(path.name)}")
    return folder


def _from_hub(repository: str, revision: str | None, weights: bool) -> Path:
    configs = CONFIG, MODELOPT_CONFIG, GPTQ_CONFIG, ADAPTER_CONFIG
    folder = _download(repository, revision, [*configs, *((INDEX, *TOKENIZER_FILES) if weights else ())])
    if weights:
        files = indexed_files(folder / INDEX) if (folder / INDEX).exists() else [SINGLE]
        _require_room(repository, folder, files)
        files += [ADAPTER_WEIGHTS] * (folder / ADAPTER_CONFIG).exists()
        _download(repository, folder.name, [name for name in files if name.endswith(".safetensors")])
        if not any((folder / name).exists() for name in files):
            why = _if_gguf(repository) or ", and archc never loads pickled ones"
            raise ArchcError(f"{repository} has no safetensors weights{why}")
    return folder


def _if_gguf(repository: str) -> str:
    """What to add to an error about a repository that lacks a checkpoint's files, if its name tells why."""
    return f"; to judge by its name, it holds {GGUF.description}" if "gguf" in repository.lower() else ""


def _require_room(repository: str, folder: Path, files: list[str]) -> None:
    """Refuse shards that the hub's cache has no room for, where their index gives their size."""
    match (folder / INDEX).exists() and read_json(folder / INDEX, MOST_INDEX_BYTES):
        case {"metadata": {"total_size": int(total) | float(total)}}:
            missing = [name for name in files if not (folder / name).exists()]
            needed = total - sum((folder / name).stat().st_size for name in files if name not in missing)
            if missing and needed > (free := shutil.disk_usage(folder).free):
                raise ArchcError(
                    f"not enough disk space to download {repository}: it needs {needed / 1e9:,.2f} GB, and the hub's "
                    f"cache has {free / 1e9:,.2f} GB free; set HF_HOME to a larger disk, or build with --size mini"
                )


def _download(repository: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and most sources are local

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[escape(name) for name in files]))
    except errors.GatedRepoError:
        raise ArchcError(f"{repository} is gated; accept its licence on the hub, then run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        name = repository + (f"@{revision}" if revision else "")
        raise ArchcError(f"{name} is neither a folder here nor a model that you can read on the hub") from None
    except Exception as error:  # the hub's client lets through those of its HTTP and transfer libraries
        raise UnavailableError(f"{repository} is not a folder here, and cannot be fetched: {error}") from None
