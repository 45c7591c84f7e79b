"""A checkpoint's implementation in transformers. No code that came with the checkpoint is run, and no pickle read."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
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
    """Reads the config at once, and loads the model, whole and in float32, only when it is run."""

    def __init__(self, source: Checkpoint) -> None:
        try:
            import transformers
        except ImportError:
            raise UnavailableError("--against transformers needs that package: pip install transformers") from None
        self._checkpoint, self._vocab = source.path, source.model.vocab
        self._adapter = source.adapter.folder if isinstance(source, Merged) else None
        if self._adapter and not find_spec("peft"):
            raise UnavailableError("--against transformers runs an adapter in PEFT: pip install peft")
        with self._reported():
            self._config = transformers.AutoConfig.from_pretrained(source.path, trust_remote_code=False)
        for name in PLACEHOLDERS:
            if hasattr(self._config, name):
                setattr(self._config, name, self._config.get_text_config().vocab_size)
        text = type(self._config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        self._models: Any = transformers.AutoModelForCausalLM if text else transformers.AutoModelForImageTextToText

    def logits(self, tokens: np.ndarray, positions: list[int]) -> Logits:
        with self._reported(), torch.no_grad():
            model, loading = self._models.from_pretrained(
                self._checkpoint,
                config=self._config,
                dtype=torch.float32,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
            model = self._adapted(model)
            logits = model(torch.tensor(tokens)[None], use_cache=False, logits_to_keep=torch.tensor(positions)).logits
        if missing := sorted(loading["missing_keys"]):
            raise UnavailableError(f"transformers finds no `{missing[0]}` in {self._checkpoint}, and would make one up")
        return dict(zip(positions, logits[0].float().numpy(), strict=True))

    def _adapted(self, model: Any) -> Any:
        """transformers has applied an adapter that lies beside its base already."""
        if not self._adapter or self._adapter.samefile(self._checkpoint):
            return model
        from peft import PeftModel

        model.resize_token_embeddings(self._vocab, mean_resizing=False)
        return PeftModel.from_pretrained(model, self._adapter).eval()

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a model that it does not know or cannot load fails in any number of ways
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise UnavailableError(f"transformers cannot run {self._checkpoint}: {cause}") from None
