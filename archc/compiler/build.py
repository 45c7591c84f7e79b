"""`archc.build`: a source in, a verified bundle out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

import archc
from archc import arguments
from archc.backends.genai import add_genai_files, check_genai
from archc.backends.genai.agreement import disagreements
from archc.bundle import Bundle
from archc.bundle.publish import Draft
from archc.compiler.calibrate import calibrated, calibration_rows, check_calibration, probed
from archc.compiler.head import rounds_head
from archc.compiler.mend import Mender
from archc.compiler.ranks import check_ranks
from archc.compiler.rehearsal import try_definitions
from archc.compiler.subject import Subject, choose, context_for, count_of, default_cache_dtype
from archc.compiler.summary import headline
from archc.compiler.write import STEPS, Writer
from archc.cost import balanced_cuts
from archc.errors import MismatchError, UnavailableError
from archc.options import ACTIVATIONS, CACHE_DTYPES, DTYPES, MOST_RANKS, QUANTIZATIONS, Options, one_of
from archc.progress import Progress
from archc.runtime.text.chat import read_template
from archc.sources import Name
from archc.targets import TARGETS, backend_of

CALL_LIMITS = ("--max-rows", "--max-tokens", "--max-wanted")
MOST_IN_A_CALL = 2**16 - 1  # which two axes of a CUDA grid can be


def build(
    source: Name,
    output: Name | None = None,
    *,
    target: str = "onnxruntime",
    weights: Name | None = None,
    adapter: Name | None = None,
    dtype: str | None = None,
    cache_dtype: str | None = None,
    quantize: str | None = None,
    calibrate: Name | None = None,
    activations: str | None = None,
    size: str | None = None,
    max_context: int | str | None = None,
    graph_only: bool = False,
    stages: int = 1,
    tensor_parallel: int = 1,
    verify: bool = True,
    no_verify: bool = False,
    plugins: bool = True,
    no_plugins: bool = False,
    set: Sequence[str] = (),
    seed: int = 0,
    sm: int | Sequence[int] = (),
    max_rows: int | None = None,
    max_tokens: int | str | None = None,
    max_wanted: int | None = None,
    triton_server: bool = False,
    genai: bool = False,
    cpu: str | None = None,
    device: str | None = None,
    dump_after: str | None = None,
    chat_template: Name | None = None,
    progress: Progress | None = None,
) -> Path:
    """Compile a .arch file, a checkpoint folder, a config.json or a hub id, and return the bundle's path.

    The keywords are the flags of `archc build`. A bundle already at `output` stays whole until the new one has
    been written and has verified.
    """
    if not isinstance(progress := progress or Progress(), Progress):
        raise arguments.wrong("progress", "an `archc.progress.Progress`", progress)
    output = None if output is None else arguments.path("output", output)
    graph_only = arguments.flag("graph_only", graph_only)
    verify = arguments.flag("verify", verify) and not arguments.flag("no_verify", no_verify)
    plugins = arguments.flag("plugins", plugins) and not arguments.flag("no_plugins", no_plugins)
    sm = tuple(arguments.integer("sm", capability, 1) for capability in arguments.several(sm))
    cpu = None if cpu is None else arguments.text("cpu", cpu)
    template = None if chat_template is None else read_template(arguments.path("chat_template", chat_template))
    one_of("target", arguments.text("target", target), TARGETS)
    one_of("dtype", dtype, DTYPES)
    one_of("cache dtype", cache_dtype, CACHE_DTYPES)
    one_of("quantization", quantize, QUANTIZATIONS)
    one_of("type of activations", activations, ACTIVATIONS)
    one_of("pass", dump_after, STEPS)
    one_of("device", device, ("cpu", "cuda"))
    max_rows, max_tokens, max_wanted = [
        None if value is None else count_of(flag, value, MOST_IN_A_CALL)
        for flag, value in zip(CALL_LIMITS, (max_rows, max_tokens, max_wanted), strict=True)
    ]
    options = Options(
        target=target,
        quantize=quantize,
        activations=activations,
        plugins=plugins,
        graph_only=graph_only,
        cpu=cpu,
        sm=sm,
        max_rows=max_rows,
        max_tokens=max_tokens,
        max_wanted=max_wanted,
        triton_server=arguments.flag("triton_server", triton_server),
        genai=arguments.flag("genai", genai),
        device=device,
        tensor_parallel=count_of("--tensor-parallel", tensor_parallel, MOST_RANKS),
    )
    check_ranks(options, calibrates=calibrate is not None)
    if options.genai:
        check_genai(options, stages)
    backend = backend_of(target).for_options(options)
    options = backend.adopt(options)
    if text := None if calibrate is None else Path(arguments.path("calibrate", calibrate)):
        check_calibration(options)

    subject = choose(source, set, weights, size, seed, graph_only, adapter)
    model, dtype = subject.model, dtype or subject.dtype
    max_context = context_for(model, max_context)
    stages = count_of("--stages", stages, len(model.layers))
    if stages > 1 and model.prediction_head:
        model = replace(model, prediction_head=None)
        subject = replace(subject, model=model, skipped=[*subject.skipped, "the prediction head, because of --stages"])
    cache_dtype = cache_dtype or default_cache_dtype(options, dtype)
    options = replace(options, dtype=dtype, cache_dtype=cache_dtype, max_context=max_context)
    path = Path("build", subject.name) if output is None else Path(output)
    writer = Writer(subject, options, backend, draft := Draft(path), progress, template)
    backend.check(options)
    rows = calibration_rows(text, subject, options) if text else None

    progress.say(headline(subject, options))
    for skipped in subject.skipped:
        progress.say(f"skipped: {skipped}")
    for note in dict.fromkeys(
        [*subject.notes, *(note for block in model.blocks() for note in block.notes(max_context))]
    ):
        progress.say(f"note: {note}")
    if rounds_head(subject, options):
        progress.say("note: the prediction head's matrices are int4, which makes a guess cheaper and changes no answer")
    if max_context > model.context:
        progress.say(f"note: the context is longer than the model's own {model.context:,}")
    if verify and not graph_only:
        try_definitions(model, subject.source)
    on_cpu_kernels = options.target == "onnxruntime" and not options.device
    cuts = balanced_cuts(model, options, stages, mapped=on_cpu_kernels) if stages > 1 else []
    mender = Mender(subject, cuts, progress)
    for attempt in count():
        with draft.claimed(_key(subject, options, stages, rows), progress.say):
            if not attempt:
                if rows is None:
                    subject = probed(subject, options, progress)
                else:
                    subject, options = calibrated(subject, options, rows, draft.root, progress)
                writer, mender = replace(writer, subject=subject), replace(mender, subject=subject)
            if options.cache_dtype == "float8" and not graph_only and not attempt:
                options = mender.rehearsed(mender.scaled(options))
            writer = replace(writer, options=options)
            writer.write(writer.graphs(cuts, dump_after), cuts)
            if options.genai:
                add_genai_files(Bundle.read(draft.folder), lambda line: progress.say(f"note: {line}"))
            if graph_only or not verify:
                outcome = "built, not executed: the graph has no weights" if graph_only else "built, not verified"
            else:
                outcome, options = _verify(draft, device, mender, options)
            if options == writer.options:
                draft.publish()
                break
    for note in disagreements(Bundle.read(path)) if options.genai and not verify else ():  # else the report has them
        progress.say(f"note: {note}")
    progress.say(f"{outcome}\nwrote {path}")
    return path


def _verify(draft: Draft, device: str | None, mender: Mender, options: Options) -> tuple[str, Options]:
    """What to say of the draft, and other options if it has to be written again with them."""
    mender.progress.status("verifying")
    try:
        report = archc.verify(draft.folder, quick=True, device=device, status=mender.progress.status)
    except UnavailableError as error:
        return f"built, not executed: {error}", mender.rehearsed(options, must_pass=True)
    if (mended := mender.after_check(report, options)) == options and not report.passed:
        raise MismatchError(
            f"the new bundle failed verification, so {draft.shown} was left as it was\n{report.summary()}\n"
            f"the failed bundle stays in {draft.folder} until the next build"
        )
    return report.summary(), mended


def _key(subject: Subject, options: Options, stages: int, rows: np.ndarray | None) -> str:
    """Differs between any two builds whose weights might, be it only because archc has changed."""
    files = [
        *Path(archc.__file__).parent.rglob("*.py"),
        *(file for folder in (subject.folder, subject.adapter) if folder for file in folder.glob("*.safetensors")),
    ]
    changed = sorted((str(path), path.stat().st_mtime_ns) for path in files)
    # Rounding to int4 rests on a run of the model, and threads change the order of its sums.
    run = options.quantize == "int4" and (rows is None or rows.tolist(), torch.get_num_threads())
    return xxh3_128_hexdigest(repr((subject.model, subject.origin, options, stages, changed, run)).encode())
