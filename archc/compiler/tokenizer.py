"""Putting a checkpoint's tokenizer into its bundle."""

from pathlib import Path

from archc.bundle.manifest import TOKENIZER, Text
from archc.checkpoints.text import read_text
from archc.compiler.subject import Subject
from archc.errors import ArchcError
from archc.progress import Progress
from archc.runtime.text.tokenizer import Codec


def write_tokenizer(subject: Subject, bundle: Path, template: str | None, progress: Progress) -> Text | None:
    """Write the tokenizer, if there is one, and return what goes with it in the manifest."""

    def note(line: str) -> None:
        progress.say(f"note: {line}")

    checkpoint = subject.folder
    tokenizer, text = read_text(checkpoint, note, subject.adapter) if checkpoint else (None, None)
    if tokenizer is None or text is None:
        if template is not None:
            raise ArchcError(f"--chat-template needs a tokenizer, and these weights came with no {TOKENIZER}")
        if checkpoint:
            note(f"the weights came with no {TOKENIZER}, so the bundle takes only token ids")
        return text
    (bundle / TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
    text = Codec(tokenizer, text).with_template(template).text
    if text.chat_template is None:
        note("the checkpoint has no chat template, so prompts are continued as they are; --chat-template adds one")
    return text
