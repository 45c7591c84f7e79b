"""What `archc run` and `archc serve` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import archc

if TYPE_CHECKING:
    from archc.runtime.generation.scheduler import Scheduler
    from archc.runtime.generation.text_model import TextModel

DraftBundle = Annotated[
    Path | None, Option(metavar="DIR", help="A smaller bundle with the same tokenizer, which guesses tokens ahead.")
]
NoSpeculation = Annotated[bool, Option("--no-speculation", help="Decode one token a step, without guessing.")]
Guesses = Annotated[
    int | None,
    Option(metavar="N", help="Guess this many tokens a step, whatever they cost; by default, as many as pay."),
]


def open_session(
    bundle: Path,
    draft: Path | None,
    no_speculation: bool,
    guesses: int | None,
    chat_template: Path | None,
    threads: int | None,
    device: str | None,
    **sizes: int,
) -> tuple["TextModel", "Scheduler"]:
    from archc.runtime.text.chat import read_template

    template = None if chat_template is None else read_template(chat_template)
    model = archc.load(bundle, threads=threads, device=device)
    if template is not None:
        model.codec = model.codec.with_template(template)
    drafter = None if draft is None else archc.load(draft, threads=threads, device=device)
    return model, model.new_session(draft=drafter, speculate=not no_speculation, guesses=guesses, **sizes)
