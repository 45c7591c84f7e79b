"""Lowering a subject, running the passes, and writing the files of its bundle."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import fx

from archc import grammar
from archc.backends.base import Backend, Job
from archc.backends.weight_store import WeightStore
from archc.bundle.manifest import ARCH, HEAD, IMPORTANCE, MANIFEST, Bundle, File, Text
from archc.bundle.publish import Draft
from archc.compiler.head import head_options
from archc.compiler.subject import Subject
from archc.compiler.summary import plugins_by_kind, weight_bytes
from archc.compiler.tokenizer import write_tokenizer
from archc.graph.listing import listing
from archc.graph.lower import lower, signature
from archc.graph.reads import reads
from archc.ir.signature import Signature
from archc.options import Options
from archc.passes import PASSES, optimize, run_passes
from archc.progress import Progress
from archc.runtime.runners.stages import joined
from archc.verification.configs import record_config

STEPS = ("lower", *(rewrite.__name__ for rewrite in PASSES))


@dataclass(frozen=True)
class Writer:
    subject: Subject
    options: Options
    backend: Backend
    draft: Draft
    progress: Progress
    chat_template: str | None = None  # in place of the checkpoint's

    def graphs(self, cuts: Sequence[int], dump_after: str | None) -> list[fx.Graph]:
        """The graph of each stage, after the passes."""

        def dump(step: str, graph: fx.Graph) -> None:
            if step == dump_after:
                self.progress.dump(listing(graph))

        self.progress.status("lowering")
        graph = lower(self.subject.model, self.options, cuts)
        dump("lower", graph)
        return run_passes(graph, self.backend.context(self.options, self.subject.source, cuts), dump)

    def write(self, graphs: list[fx.Graph], cuts: Sequence[int]) -> None:
        """Fill the draft."""
        head = self._head_graph()
        sizes = [0 if self.options.graph_only else weight_bytes(graph) for graph in filter(None, [*graphs, head])]
        self.backend.check_memory(max(sizes))
        self.draft.require_room(sum(sizes) * self.backend.weight_copies(with_head=bool(head)))
        self.progress.expect(sum(sizes))
        whole = self.draft.folder
        text = write_tokenizer(self.subject, whole, self.chat_template, self.progress)
        if self.subject.folder:
            record_config(self.subject.folder, whole)
        if importance := self.subject.source.importance:
            (whole / IMPORTANCE).write_bytes(save(dict(importance)))
        if len(graphs) == 1:
            parts = [self._emit(graphs[0], whole, text, head)]
        else:
            parts = [self._emit(graph, whole / f"stage-{index}") for index, graph in enumerate(graphs)]
            stages = {part.path.name: File.of(part.path / MANIFEST) for part in parts}
            readers = {name: index for index, part in enumerate(parts) for name in part.signature.inputs}
            bundle = self._begin(whole, joined([part.signature for part in parts]), text)
            details = {"last_reader": readers, "cuts": list(cuts), "reads": asdict(reads(graphs, self.options))}
            replace(bundle, stages=stages, details=details).save({})
        self.progress.expect(None)
        kernels = {plugin for part in parts for plugin in part.details.get("plugins", ())}
        for line in plugins_by_kind(graphs, kernels):
            self.progress.say(line)

    def _head_graph(self) -> fx.Graph | None:
        if not (predictor := self.subject.model.predictor):
            return None
        options = head_options(self.subject, self.options)
        return optimize(lower(predictor, options), self.backend.context(options, self.subject.source))

    def _emit(self, graph: fx.Graph, folder: Path, text: Text | None = None, head: fx.Graph | None = None) -> Bundle:
        bundle, store = self._begin(folder, signature(graph), text), self._store(folder)
        details = self._written(graph, folder, store)
        if head:
            replace(self, options=head_options(self.subject, self.options))._emit_head(head, folder, store)
        if store.resumed:
            self.progress.say(f"resumed after {store.resumed / 1e6:,.1f} MB that an interrupted build wrote")
        return replace(bundle, details=details).save(store.files)

    def _emit_head(self, graph: fx.Graph, model_folder: Path, model_store: WeightStore) -> None:
        """A graph may name only files in its own folder, so one that shares the model's weights moves to theirs."""
        bundle, shared = self._begin(folder := model_folder / HEAD, signature(graph), None), self.backend.graph_file
        details = self._written(graph, folder, model_store if shared else self._store(folder))
        if shared:
            details["graph"] = (folder / shared).replace(model_folder / Path(shared).with_stem(HEAD)).name
        borrows = bool((head := self.subject.model.prediction_head) and head.borrowers())
        replace(bundle, details=details | {"borrows": borrows}).save({})

    def _store(self, folder: Path) -> WeightStore:
        return WeightStore(folder, self.draft.root / f"{folder.name}.journal", self.progress.advance)

    def _written(self, graph: fx.Graph, folder: Path, store: WeightStore) -> dict[str, Any]:
        """Write a graph and its weights, and return the target's details."""
        self.progress.status(f"writing {folder.name}")
        job = Job(graph, self.subject.source, self.options, folder, store, self.progress.status)
        return self.backend.write(job) | {"reads": asdict(reads([graph], self.options))}

    def _begin(self, folder: Path, signature: Signature, text: Text | None) -> Bundle:
        subject = self.subject
        folder.mkdir(exist_ok=True)
        (folder / ARCH).write_text(grammar.render(subject.model), encoding="utf-8")
        return Bundle(
            path=folder,
            name=subject.name,
            miniature=subject.miniature,
            options=self.options,
            weights=subject.origin,
            signature=signature,
            text=text,
        )
