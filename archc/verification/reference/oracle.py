"""A checkpoint's implementation in transformers. No code that came with the checkpoint is run, and no pickle read."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch

from archc.checkpoints.adapters.merged import Merged
from archc.checkpoints.reader import Checkpoint
from archc.errors import UnavailableError
from archc.verification.tracks import Logits

# A multimodal model replaces these tokens' embeddings, and a random prompt may hold them.
PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class Transformers:
    """Reads the config at once, and loads the model, whole and in float32, only when it is run.

    `adapter` is the folder of one, which may have added tokens up to `vocab`.
    """

    def __init__(self, checkpoint: Path, adapter: Path | None = None, vocab: int | None = None) -> None:
        try:
            import transformers
        except ImportError:
            raise UnavailableError("transformers is not installed: pip install transformers") from None
        self._checkpoint, self._adapter, self._vocab = checkpoint, adapter, vocab
        if self._adapter and not find_spec("peft"):
            raise UnavailableError("--against transformers runs an adapter in PEFT: pip install peft")
        with self.reported():
            self.config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
        for name in PLACEHOLDERS:
            if hasattr(self.config, name):
                setattr(self.config, name, self.config.get_text_config().vocab_size)
        text = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        self._models: Any = transformers.AutoModelForCausalLM if text else transformers.AutoModelForImageTextToText

    @classmethod
    def of(cls, source: Checkpoint) -> "Transformers":
        return cls(source.path, source.adapter.folder if isinstance(source, Merged) else None, source.model.vocab)

    @cached_property
    def model(self) -> Any:
        with self.reported():
            model, loading = self._models.from_pretrained(
                self._checkpoint,
                config=self.config,
                dtype=torch.float32,
                attn_implementation="eager",  # for either, a config could name a kernel on the hub, which is code
                experts_implementation="eager",
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
            model = self._adapted(model)
        if missing := sorted(loading["missing_keys"]):
            raise UnavailableError(f"transformers finds no `{missing[0]}` in {self._checkpoint}, and would make one up")
        return model

    def logits(self, tokens: np.ndarray, wanted: list[int], **inputs: Any) -> Logits:
        return dict(zip(wanted, self.forward(tokens, wanted, **inputs).logits[0].float().numpy(), strict=True))

    def forward(self, tokens: np.ndarray, wanted: list[int], **inputs: Any) -> Any:
        """The model's outputs for one row, with the logits of the `wanted` tokens."""
        model, kept = self.model, torch.tensor(wanted)
        keeps = "logits_to_keep" in signature(model.forward).parameters
        inputs = {"use_cache": False, **inputs, **({"logits_to_keep": kept} if keeps else {})}
        with self.reported(), torch.no_grad():
            outputs = model(torch.tensor(tokens)[None], return_dict=True, **inputs)
        outputs.logits = outputs.logits if keeps else outputs.logits[:, kept]
        return outputs

    def _adapted(self, model: Any) -> Any:
        """transformers has applied an adapter that lies beside its base already."""
        if not self._adapter or self._adapter.samefile(self._checkpoint):
            return model
        from peft import PeftModel

        model.resize_token_embeddings(self._vocab, mean_resizing=False)
        return PeftModel.from_pretrained(model, self._adapter).eval()

    @contextmanager
    def reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a model that it does not know or cannot load fails in any number of ways
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise UnavailableError(f"transformers cannot run {self._checkpoint}: {cause}") from None
