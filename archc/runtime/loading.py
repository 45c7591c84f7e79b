"""Opening a bundle on its target's runner."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from os import PathLike, environ, sched_getaffinity
from pathlib import Path
from typing import Any

from archc import arguments
from archc.bundle import Bundle
from archc.errors import ArchcError, UnavailableError
from archc.install import compiler_module, not_installed
from archc.ir.signature import Signature
from archc.runtime.cuda.placement import PlacingRunner
from archc.runtime.generation.head import Head
from archc.runtime.generation.text_model import TextModel
from archc.runtime.runners.base import Runner
from archc.runtime.runners.exchange import Exchange
from archc.runtime.runners.stages import Chain
from archc.runtime.runners.tensor_parallel import Meeting, Team

MOST_THREADS = 4096


def load(path: str | PathLike[str], threads: int | None = None, device: str | None = None) -> TextModel:
    """A bundle, ready to run. It may hold native code, so load only one that you would run as a program."""
    threads = None if threads is None else arguments.integer("threads", threads)
    device = None if device is None else arguments.text("device", device)
    bundle = _open_whole(arguments.path("path", path))
    runner, head = open_runner(bundle, threads=threads, device=device), None
    if head_bundle := bundle.head():
        head = Head(open_runner(head_bundle, threads=threads, device=device), head_bundle)
        bundle.require_unchanged()
    return TextModel(runner, bundle, head)


def open_runner(bundle: Bundle, *, taps: bool = False, threads: int | None = None, device: str | None = None) -> Runner:
    if threads is not None and not 1 <= threads <= MOST_THREADS:
        raise ArchcError(f"threads must be at least 1 and at most {MOST_THREADS:,}, not {threads}")
    if bundle.options.graph_only:
        raise UnavailableError(f"{bundle.path} was built with --graph-only, so it has no weights to run")
    if _under_torchrun() and bundle.parts:
        from archc.runtime.distributed import job

        return job.open_runner(bundle, _open_graph, taps=taps, threads=threads, device=device)
    if bundle.stages:
        stages = map(bundle.stage, range(len(bundle.stages)))
        return Chain([open_runner(stage, taps=taps, threads=threads, device=device) for stage in stages])
    if bundle.ranks:
        meeting = Meeting(len(bundle.ranks))
        share = max((threads or len(sched_getaffinity(0))) // len(bundle.ranks), 1)
        ranks = [
            _open_graph(bundle.rank(exchange.rank), exchange, taps=taps, threads=share, device=device)
            for exchange in meeting.exchanges
        ]
        return Team(ranks, meeting, bundle.signature, taps=taps)
    return _open_graph(bundle, None, taps=taps, threads=threads, device=device)


def _open_graph(
    bundle: Bundle, exchange: Exchange | None, *, taps: bool, threads: int | None, device: str | None
) -> Runner:
    """A bundle that has neither stages nor ranks inside it. One that is itself a rank needs an `exchange`."""
    try:
        opener = _opener(bundle, taps)
    except ModuleNotFoundError as error:
        raise not_installed(error) from None
    if exchange:
        opener = partial(opener, exchange=exchange)
    runner = opener(bundle.path, bundle.signature, bundle.details, taps=taps, threads=threads, device=device)
    bundle.require_unchanged()
    runner.reach = None if taps else bundle.details.get("reach")
    if isinstance(runner, PlacingRunner) and runner.gpu and not taps:
        with suppress(ImportError):  # without PyTorch, tokens are chosen on the host
            from archc.runtime.cuda.torch_placement import choose_on_gpu

            choose_on_gpu(runner, runner.gpu.ordinal)
    return runner


def follow(path: Path) -> None:
    """Under torchrun, every rank but the first stays here to serve its part of the bundle, and then exits."""
    if _under_torchrun() and (bundle := _open_whole(path)).parts:
        from archc.runtime.distributed import job

        job.join(bundle, _open_graph)


def _open_whole(path: str | Path) -> Bundle:
    try:
        bundle = Bundle.open(path)
        bundle.require_whole()
    except (ArchcError, OSError) as error:
        if _under_torchrun():
            from archc.runtime.distributed import job

            job.withdraw(error)
        raise
    return bundle


def _opener(bundle: Bundle, taps: bool) -> Callable[..., Runner]:
    """What opens the bundle's graph. One that has to be compiled first is opened by its backend."""
    match bundle.options.target:
        case "onnxruntime" | "onnx":
            from archc.runtime.runners import onnxruntime

            return onnxruntime.open_runner
        case "tensorrt" if taps or (bundle.details["plugins"] and "library" not in bundle.details):
            needed_by = "an engine with taps, or one with plugins that archc 0.1.0 built, is built again, which"
            return compiler_module("archc.backends.tensorrt.engine", needed_by).open_runner
        case "tensorrt":
            return _open_stored_engine
        case "torch":
            return compiler_module("archc.backends.torch.runner", "a bundle of the torch target").open_runner
    raise ArchcError(f"{bundle.path} is for the unknown target `{bundle.options.target}`")


def _open_stored_engine(
    folder: Path,
    signature: Signature,
    details: dict[str, Any],
    *,
    device: str | None,
    exchange: Exchange | None = None,
    **_: Any,
) -> Runner:
    from archc.runtime.runners.tensorrt.runner import gpu_for, load_engine
    from archc.runtime.runners.tensorrt.settings import ENGINE_FILE, Settings

    gpu = gpu_for(Settings(**details["settings"]), device)
    return load_engine(
        folder / details.get("engine", ENGINE_FILE), gpu, signature, details, taps=False, exchange=exchange
    )


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in environ and environ.get("WORLD_SIZE", "1") != "1"
