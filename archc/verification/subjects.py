"""`archc.verify`: opening what is to be checked and the weights that it is checked against."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from archc.backends.torch.runner import default_device
from archc.bundle import Bundle
from archc.checkpoints.reader import Checkpoint
from archc.errors import ArchcError
from archc.loading import follow, open_runner
from archc.options import Options
from archc.sources import Name, find_weights, reference, resolve
from archc.verification.comparison import Comparison, Status
from archc.verification.foreign import ForeignRunner
from archc.verification.oracle import Transformers
from archc.verification.report import Report

NO_TRITON = "on the CPU the plugins ran as their PyTorch definitions, so no Triton kernel was executed"


def verify(
    path: Name,
    *,
    weights: Name | None = None,
    source: Name | None = None,
    against: str | None = None,
    quick: bool = False,
    cases: Sequence[str] = (),
    seed: int = 0,
    device: str | None = None,
    status: Status = lambda _: None,
) -> Report:
    """Compare a bundle, or another tool's ONNX file, with eager execution. See `Report.passed`.

    `weights` is where a bundle's checkpoint has moved to, and `source` is the checkpoint of an ONNX file.
    `against="transformers"` adds that implementation. `quick` bounds the work, `cases` keeps those so named, and
    `seed` draws other prompts. Raises UnavailableError if this machine cannot run the check.
    """
    if against not in (None, "transformers"):
        raise ArchcError(f"cannot compare against `{against}`; the only choice is transformers")
    if seed < 0:
        raise ArchcError(f"the seed must not be negative, and is {seed}")
    coverage = {"quick": quick, "cases": cases, "seed": seed, "status": status}
    if Path(path).suffix.lower() == ".onnx" and not Path(path).is_dir():
        if source is None or weights is not None or against is not None:
            raise ArchcError("an ONNX file takes --source CHECKPOINT, and neither --weights nor --against")
        report = _graph(Path(path), source, device, coverage)
    elif source is not None:
        raise ArchcError("--source is for an ONNX file; name a bundle's checkpoint with --weights")
    else:
        follow(Path(path))
        report = _bundle(Bundle.open(path), weights, device, against is not None, coverage)
    flags = {"--weights": weights, "--source": source, "--against": against, "--seed": seed, "--device": device}
    words = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
    return replace(report, command=["archc", "verify", str(path), *words, *["--quick"] * quick])


def _bundle(bundle: Bundle, weights: Name | None, device: str | None, oracle: bool, coverage: dict[str, Any]) -> Report:
    spec, source = reference(bundle, weights)
    checkpoint = weights or bundle.weights.checkpoint
    if isinstance(source, Checkpoint) and source.fingerprint() != bundle.weights.fingerprint:
        raise ArchcError(f"the weights in {checkpoint} are not those that {bundle.path} was built from")
    if oracle and not checkpoint:
        raise ArchcError(f"--against transformers needs a checkpoint, and {bundle.path} was built from a seed")
    transformers = Transformers(find_weights(checkpoint)) if oracle and checkpoint else None
    coverage["status"]("hashing the bundle")
    bundle.check_hashes()

    comparison = Comparison(spec, source, bundle.options, **coverage)
    comparison.check_bundle(partial(open_runner, bundle, device=device))
    if transformers:
        comparison.check_oracle(transformers.logits)
    target = " ".join(filter(None, (bundle.options.target, bundle.options.quantize)))
    report = replace(comparison.report(), target=target)
    if bundle.options.target == "torch" and (device or default_device()) == "cpu":
        return replace(report, notes=[*report.notes, NO_TRITON])
    return replace(report, kernels=list(bundle.details.get("plugins", ())))


def _graph(path: Path, source: Name, device: str | None, coverage: dict[str, Any]) -> Report:
    if not path.is_file():
        raise ArchcError(f"{path}: no such file")
    resolved = resolve(source, weights=True)
    if resolved.checkpoint is None:
        raise ArchcError(f"--source needs a checkpoint folder or a hub id, and {source} has no weights")
    spec, runner = resolved.model, ForeignRunner(path, resolved.model, device)
    options = Options(dtype=runner.dtype, max_context=min(spec.context, runner.max_context))
    comparison = Comparison(spec, Checkpoint(resolved.checkpoint, spec), options, **coverage)
    comparison.check_logits(runner, all_logits=runner.all_logits)
    notes = ["the graph has no taps, so only its logits are compared, one row at a time", *runner.failures[:1]]
    return replace(comparison.report(), target=path.name, notes=notes)
