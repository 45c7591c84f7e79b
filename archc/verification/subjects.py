"""`archc.verify`: opening what is to be checked and the weights that it is checked against."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from archc import arguments
from archc.backends.genai.agreement import disagreements
from archc.backends.torch.runner import default_device
from archc.blocks.model import Model
from archc.bundle import Bundle
from archc.bundle.manifest import TOKENIZER
from archc.checkpoints.adapters.merged import Merged
from archc.checkpoints.reader import Checkpoint
from archc.cost import balanced_cuts
from archc.errors import ArchcError
from archc.options import one_of
from archc.runtime.loading import follow, open_runner
from archc.runtime.text.tokenizer import Codec
from archc.sources import Name, reference
from archc.verification.adapter_effect import AdapterEffect
from archc.verification.comparison import Comparison
from archc.verification.configs import check_config
from archc.verification.foreign.exports import is_export
from archc.verification.foreign.validation import validate
from archc.verification.genai import GenaiRunner
from archc.verification.head import check_hidden, with_head
from archc.verification.judge.quality import read_text, sample_text
from archc.verification.plan.budget import Coverage
from archc.verification.plan.chat import sample_chat
from archc.verification.reference.oracle import Transformers
from archc.verification.report.report import Report
from archc.verification.trial import Request, Status
from archc.verification.weights.audit import audit
from archc.verification.weights.calibrated import with_accepted_rows
from archc.weights.calibrated import FARTHEST

CALIBRATED = f"calibrated rows were held to their digests, and to {FARTHEST} times the error of plain rounding"
NO_TRITON = "on the CPU the plugins ran as their PyTorch definitions, so no Triton kernel was executed"


def verify(
    path: Name,
    *,
    weights: Name | None = None,
    adapter: Name | None = None,
    source: Name | None = None,
    against: Name | None = None,
    quick: bool = False,
    cases: Sequence[str] = (),
    tokens: int | None = None,
    text: Name | None = None,
    max_kl: float | None = None,
    seed: int = 0,
    device: str | None = None,
    status: Status = lambda _: None,
) -> Report:
    """Compare a bundle, or another tool's export, with eager execution. See `Report.passed`.

    `weights` and `adapter` are where a bundle's have moved to, and `source` is the checkpoint of an export.
    `against` is another bundle or export to compare with, or "transformers" for that implementation.
    `quick` bounds the work, `cases` keeps those so named, `tokens`
    is the length of the long ones, and `seed` draws other prompts. `text` is a file on which to measure perplexity and
    KL divergence, and `max_kl` the most that passes. Raises UnavailableError if this machine cannot run the check.
    """
    path = Path(arguments.path("path", path))
    paths = {"weights": weights, "adapter": adapter, "source": source, "text": text}
    weights, adapter, source, text = (
        None if given is None else arguments.path(name, given) for name, given in paths.items()
    )
    oracle = against == "transformers"  # a Path of that name is a folder
    against = None if against is None else arguments.path("against", against)
    one_of("device", device, ("cpu", "cuda"))
    coverage = Coverage(
        quick=arguments.flag("quick", quick),
        cases=[arguments.text("cases", case) for case in arguments.several(cases)],
        tokens=None if tokens is None else arguments.integer("tokens", tokens, 1),
        seed=arguments.integer("seed", seed, 0),
    )
    if oracle and set(coverage.cases) == {"far"}:
        raise ArchcError("transformers cannot start from the made-up state of the case `far`; name another case too")
    max_kl = None if max_kl is None else arguments.real("max_kl", max_kl, 0)
    request = Request(coverage, None if text is None else Path(text), max_kl, device, status)
    other = None if against is None or oracle else Path(against)
    if other and not other.exists():
        raise ArchcError(f"cannot compare against `{other}`: it is not `transformers`, and no such file or folder")
    if other or is_export(path):
        if weights is not None or adapter is not None:
            what = "--against compares the two as they are" if other else f"{path} is another tool's export"
            raise ArchcError(f"{what}, so drop --weights and --adapter; a checkpoint is named with --source")
        report = validate(path, source, other, oracle, request)
    elif source is not None:
        Bundle.read(path)
        raise ArchcError("--source is for another tool's export; name a bundle's checkpoint with --weights")
    else:
        follow(path)
        report = _bundle(Bundle.open(path), weights, adapter, oracle, request)
    flags: dict[str, object] = {
        "--weights": weights,
        "--adapter": adapter,
        "--source": source,
        "--against": against,
        "--tokens": coverage.tokens,
    }
    flags |= {"--text": text, "--max-kl": max_kl, "--seed": coverage.seed or None, "--device": device}
    words = [str(word) for flag, value in flags.items() if value is not None for word in (flag, value)]
    return replace(report, command=["archc", "verify", str(path), *words, *["--quick"] * coverage.quick])


def _bundle(bundle: Bundle, weights: Name | None, adapter: Name | None, oracle: bool, request: Request) -> Report:
    spec, source = reference(bundle, weights, adapter)
    options, checkpoint = bundle.options, weights or bundle.weights.checkpoint
    if isinstance(source, Checkpoint) and source.fingerprint() != bundle.weights.fingerprint:
        raise ArchcError(f"the weights in {checkpoint} are not those that {bundle.path} was built from")
    notes = check_config(bundle, spec, source.path) if isinstance(source, Checkpoint) else []
    if oracle and not checkpoint:
        raise ArchcError(f"--against transformers needs a checkpoint, and {bundle.path} was built from a seed")
    transformers = Transformers.of(source) if oracle and isinstance(source, Checkpoint) else None
    codec = Codec.of(bundle) if TOKENIZER in bundle.files else None
    encode = codec.encode if codec else None
    text = read_text(request.text, encode, spec.vocab) if request.text else None
    request.status("hashing the bundle")
    bundle.check_hashes()

    runner = open_runner(bundle, taps=True, device=request.device)
    sample, chat, cuts = sample_text(encode, spec.vocab), sample_chat(codec, spec.vocab), _cuts(bundle, spec)
    if options.calibrated:
        source = with_accepted_rows(bundle, spec, source, cuts, request.status)
        notes.append(CALIBRATED)
    comparison = Comparison(
        spec, source, options, request.coverage, cuts=cuts, sample=sample, chat=chat, status=request.status
    )
    comparison.check_taps(runner)
    wrong_states = check_hidden(runner, spec, source, options, request.coverage.seed) if spec.prediction_head else []
    adapted = source if isinstance(source, Merged) else None
    effect = AdapterEffect.record(runner, adapted, options, sample, request.coverage.seed) if adapted else None
    del runner  # two at once may not fit in memory
    runner = open_runner(bundle, device=request.device)
    comparison.check_shipped(runner)
    if request.quality or options.quantize or options.cache_dtype == "float8":
        comparison.check_quality(runner, text, request.max_kl)
    del runner
    if options.genai:
        comparison.check_genai(genai := GenaiRunner(bundle))
        notes += [*genai.failures, *disagreements(bundle)]
        del genai
    if transformers:
        comparison.check_oracle(transformers.logits)
        del transformers
    comparison.settle_doubts()
    report = replace(
        comparison.report().with_audit(*audit(bundle, spec, source, cuts, request.status)),
        model=bundle.name,
        target=" ".join(filter(None, (options.target, options.quantize))),
        weights=f"fingerprint {bundle.weights.fingerprint}" if checkpoint else f"seed {bundle.weights.seed}",
    )
    del comparison  # and its weights, before other references read theirs
    report = effect.added_to(report, cuts) if effect else report
    if predictor := spec.predictor:
        if not (head := bundle.head()):
            raise ArchcError(
                f"the model of {bundle.path} has a prediction head, and the bundle lacks it; build it again"
            )
        report = replace(report, mismatches=[*report.mismatches, *wrong_states])
        report = with_head(report, head, predictor, source, request.coverage, request.device, request.status)
    if options.target == "torch" and (request.device or default_device()) == "cpu":
        return replace(report, notes=[*report.notes, *notes, NO_TRITON])
    return replace(report, notes=[*report.notes, *notes], kernels=list(bundle.details.get("plugins", ())))


def _cuts(bundle: Bundle, spec: Model) -> list[int]:
    """Format 1 did not record them."""
    if not bundle.stages:
        return []
    return bundle.details.get("cuts") or balanced_cuts(spec, bundle.options, len(bundle.stages))
