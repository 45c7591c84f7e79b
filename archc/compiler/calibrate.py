"""What a build learns about a model before rounding it to 4 bits: from a text with `--calibrate`, or from a probe."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from weakref import finalize

import numpy as np

from archc.calibration.layers import Calibration
from archc.calibration.probe import measure_importance
from archc.calibration.text import read_rows
from archc.compiler.subject import Subject
from archc.errors import ArchcError
from archc.options import Options
from archc.progress import Progress
from archc.verification.judge.quality import checkpoint_encoder
from archc.verification.reference.eager import reference_graph
from archc.weights.calibrated import FORMAT


def check_calibration(options: Options) -> None:
    if options.quantize != FORMAT:
        raise ArchcError(f"--calibrate chooses 4-bit codes, so it needs --quantize {FORMAT}")
    if options.graph_only:
        raise ArchcError("--graph-only writes no weights, so it cannot be combined with --calibrate")


def calibration_rows(path: Path, subject: Subject, options: Options) -> np.ndarray:
    """An adapter's own tokenizer comes before its base's."""
    encoders = (checkpoint_encoder(folder) for folder in (subject.adapter, subject.folder) if folder)
    return read_rows(path, next(filter(None, encoders), None), subject.model.vocab, options.max_context)


def probed(subject: Subject, options: Options, progress: Progress) -> Subject:
    """With the importance of each matrix's inputs. Seeded weights have no inputs that stand out."""
    if options.quantize != FORMAT or not subject.origin.checkpoint:
        return subject
    graph, vocab = reference_graph(subject.model, options), subject.model.vocab
    importance = measure_importance(
        graph, subject.source, vocab, options.max_context, lambda doing: progress.status(f"probing: {doing}")
    )
    return replace(subject, source=subject.source.with_importance(importance))


def calibrated(
    subject: Subject, options: Options, rows: np.ndarray, scratch: Path, progress: Progress
) -> tuple[Subject, Options]:
    """The subject with its matrices rounded, and the options that record them. `scratch` is a folder with room."""
    spool = TemporaryFile(dir=scratch)  # noqa: SIM115, since it is read for as long as the new source lives
    calibration = Calibration(reference_graph(subject.model, options), subject.source, spool)
    try:
        calibration.read_through(rows, lambda doing: progress.status(f"calibrating: {doing}"))
    finally:
        finalize(calibration.source, spool.close)
    if not calibration.digests:
        raise ArchcError("--calibrate has nothing to round: the checkpoint's matrices have 4 bits already")
    progress.say(f"calibrated {len(calibration.digests):,} weights on {rows.size:,} tokens")
    return replace(subject, source=calibration.source), replace(options, calibrated=calibration.digests)
