"""Lowering a subject, running the passes, and writing the files of its bundle."""

from collections.abc import Iterable, Sequence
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
from archc.compiler.ranks import joined_ranks, rank_details, shared_details
from archc.compiler.subject import Subject
from archc.compiler.summary import plugins_by_kind, weight_bytes
from archc.compiler.tokenizer import write_tokenizer
from archc.graph.listing import listing
from archc.graph.lower import lower, signature
from archc.graph.reads import reads
from archc.ir.signature import Signature
from archc.options import Options
from archc.passes import PASSES, run_passes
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
        """The graph of each rank of each stage, after the passes."""

        def dump(step: str, graph: fx.Graph) -> None:
            if step == dump_after:
                self.progress.dump(listing(graph))

        self.progress.status("lowering")
        graph = lower(self.subject.model, self.options, cuts)
        dump("lower", graph)
        return run_passes(graph, self.backend.context(self.options, self.subject.source, cuts), dump)

    def write(self, graphs: list[fx.Graph], cuts: Sequence[int]) -> None:
        """Fill the draft."""
        heads, ranks = self._head_graphs(), self.options.tensor_parallel
        sizes = [0 if self.options.graph_only else weight_bytes(graph) for graph in (*graphs, *heads)]
        self.backend.check_memory(max(sizes))
        self.draft.require_room(sum(sizes) * self.backend.weight_copies(with_head=bool(heads)))
        self.progress.expect(sum(sizes))
        whole = self.draft.folder
        text = write_tokenizer(self.subject, whole, self.chat_template, self.progress)
        if self.subject.folder:
            record_config(self.subject.folder, whole)
        if importance := self.subject.source.importance:
            (whole / IMPORTANCE).write_bytes(save(dict(importance)))
        if not cuts:
            parts = [self._emit_stage(graphs, whole, text, heads)]
        else:
            starts = enumerate(range(0, len(graphs), ranks))
            parts = [self._emit_stage(graphs[at : at + ranks], whole / f"stage-{index}") for index, at in starts]
            readers = {name: index for index, part in enumerate(parts) for name in part.signature.inputs}
            bundle = self._begin(whole, joined([part.signature for part in parts]), text)
            read = asdict(reads(graphs[::ranks], self.options))
            details = {"last_reader": readers, "cuts": list(cuts), "reads": read}
            replace(bundle, stages=_listed(part.path for part in parts), details=details).save({})
        self.progress.expect(None)
        kernels = {plugin for part in parts for plugin in part.details.get("plugins", ())}
        for line in plugins_by_kind(graphs, kernels):
            self.progress.say(line)

    def _head_graphs(self) -> list[fx.Graph]:
        """The prediction head's graph on each rank, if there is a head."""
        if not (predictor := self.subject.model.predictor):
            return []
        options = head_options(self.subject, self.options)
        return run_passes(lower(predictor, options), self.backend.context(options, self.subject.source))

    @property
    def _for_head(self) -> "Writer":
        return replace(self, options=head_options(self.subject, self.options))

    def _emit_stage(
        self, graphs: list[fx.Graph], folder: Path, text: Text | None = None, heads: Sequence[fx.Graph] = ()
    ) -> Bundle:
        """A stage is one graph, or a folder with a bundle for each rank."""
        if len(graphs) == 1:
            return self._emit(graphs[0], folder, text, heads[0] if heads else None)
        bundle = self._begin(folder, joined_ranks(graphs), text)
        ranks = [
            self._emit(graph, folder / f"rank-{rank}", head=heads[rank] if heads else None, rank=rank)
            for rank, graph in enumerate(graphs)
        ]
        if heads:
            head = self._for_head._begin(folder / HEAD, joined_ranks(heads), None)
            listed = {rank.path.name: File.of(rank.path / HEAD / MANIFEST) for rank in ranks}
            replace(head, ranks=listed, details=shared_details(Bundle.read(ranks[0].path / HEAD))).save({})
        return replace(bundle, ranks=_listed(rank.path for rank in ranks), details=shared_details(ranks[0])).save({})

    def _emit(
        self,
        graph: fx.Graph,
        folder: Path,
        text: Text | None = None,
        head: fx.Graph | None = None,
        rank: int | None = None,
    ) -> Bundle:
        bundle, store = self._begin(folder, signature(graph), text), self._store(folder)
        details = self._written(graph, folder, store) | rank_details(graph, rank)
        if head:
            self._for_head._emit_head(head, folder, store, rank)
        if store.resumed:
            self.progress.say(f"resumed after {store.resumed / 1e6:,.1f} MB that an interrupted build wrote")
        return replace(bundle, details=details).save(store.files)

    def _emit_head(self, graph: fx.Graph, model_folder: Path, model_store: WeightStore, rank: int | None) -> None:
        """A graph may name only files in its own folder, so one that shares the model's weights moves to theirs."""
        bundle, shared = self._begin(folder := model_folder / HEAD, signature(graph), None), self.backend.graph_file
        details = self._written(graph, folder, model_store if shared else self._store(folder))
        if shared:
            details["graph"] = (folder / shared).replace(model_folder / Path(shared).with_stem(HEAD)).name
        borrows = bool((head := self.subject.model.prediction_head) and head.borrowers())
        replace(bundle, details=details | {"borrows": borrows} | rank_details(graph, rank)).save({})

    def _store(self, folder: Path) -> WeightStore:
        name = ".".join(folder.relative_to(self.draft.folder).parts) or folder.name
        return WeightStore(folder, self.draft.root / f"{name}.journal", self.progress.advance)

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


def _listed(folders: Iterable[Path]) -> dict[str, File]:
    return {folder.name: File.of(folder / MANIFEST) for folder in folders}
