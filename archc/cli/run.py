"""`archc run`."""

import json as jsonlib
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import partial
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from archc.cli.common import BundleArgument, ChatTemplateFile, Device, Threads, complain, counted
from archc.cli.generating import DraftBundle, Guesses, NoSpeculation, open_session
from archc.errors import ArchcError, LostRankError

if TYPE_CHECKING:
    from archc.runtime.generation.text_model import Answer
    from archc.runtime.text.tokenizer import Codec

MOST_PROMPT_BYTES = 64 * 2**20
ONE_PROMPT = "give one of --prompt-file, --prompt or --ids"


def run(
    bundle: BundleArgument,
    prompt: Annotated[str | None, Option(help="Text; a user's message if the model has a chat template.")] = None,
    prompt_file: Annotated[
        Path | None, Option(metavar="FILE", help="The prompt as UTF-8; - is standard input.")
    ] = None,
    ids: Annotated[str | None, Option(help="Token ids, such as 5,6,7, in place of text. Prints ids.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int, counted("The most tokens to generate.")] = 256,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, Option(help="Sample from this many of the likeliest tokens; 0 is all.")] = 0,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that hold this probability.")] = 1.0,
    min_p: Annotated[float, Option(help="Leave out tokens under this share of the likeliest's probability.")] = 0.0,
    repetition_penalty: Annotated[float, Option(help="Over 1, discourages the prompt's and answer's tokens.")] = 1.0,
    presence_penalty: Annotated[float, Option(help="Taken from the logit of each token in the answer.")] = 0.0,
    frequency_penalty: Annotated[float, Option(help="The same, for each time that it is there.")] = 0.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End the answer before this text. May be repeated.")] = None,
    thinking: Annotated[bool | None, Option(help="The template's enable_thinking; by default its own.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    json: Annotated[bool, Option("--json", help="Print the answer, its tokens and their counts as JSON.")] = False,
    logprobs: Annotated[int | None, Option(metavar="N", help="With --json: logprobs, and N alternatives.")] = None,
    draft: DraftBundle = None,
    no_speculation: NoSpeculation = False,
    guesses: Guesses = None,
    chat_template: ChatTemplateFile = None,
    threads: Threads = None,
    device: Device = None,
) -> None:
    """Generate from a prompt, or from standard input. On a terminal and with no prompt, chat."""
    from archc.runtime.loading import follow

    follow(bundle)
    given = [way for way in (prompt, prompt_file, ids) if way is not None]
    chats = not given and sys.stdin.isatty()
    if len(given) > 1:
        raise ArchcError(ONE_PROMPT)
    if chats and (raw or json):
        raise ArchcError("--raw and --json need a prompt")
    if logprobs is not None and not json:
        raise ArchcError("--logprobs needs --json")
    if ids is not None and (stop or system is not None or thinking is not None):
        raise ArchcError("--stop, --system and --thinking are for text, not for --ids")
    if raw and system is not None:
        raise ArchcError("--system needs the chat template, which --raw leaves out")
    tokens = _tokens(ids or "")
    if prompt is None and ids is None and not chats:
        prompt = _read(prompt_file)

    sizes = {} if chats else {"memory": 0}
    model, session = open_session(bundle, draft, no_speculation, guesses, chat_template, threads, device, **sizes)
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "seed": seed,
        "logprobs": logprobs,
        "session": session,
    }
    show = _print_json if json else _print
    if ids is not None:
        show(model.generate_ids(tokens, **options))
        return
    if thinking is not None:
        options["enable_thinking"] = thinking
    generate: Callable[..., Answer[str]] = partial(model.generate, stop=stop or (), **options)
    messages = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        model.codec.template()  # says so if there is none
        _chat(model.codec, generate, messages)
    elif messages:
        show(generate([*messages, {"role": "user", "content": prompt}]))
    else:
        if not raw and model.codec.text.chat_template is None:
            print("note: this bundle has no chat template, so the prompt is continued as it is", file=sys.stderr)
        show(generate(prompt, raw=raw))


def _chat(codec: "Codec", generate: Callable[..., "Answer[str]"], messages: list[dict[str, str]]) -> None:
    from archc.runtime.text.reply import Reasoning, prompt_end

    with suppress(ImportError):
        import readline  # noqa: F401, since importing it gives `input` line editing and lines of any length
    print("Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            line = input("> ")
        except EOFError:
            print()
            return
        if not line.strip():
            continue
        turn = [*messages, {"role": "user", "content": line}]
        try:
            text = _print(answer := generate(turn))
        except LostRankError:
            raise
        except ArchcError as error:  # the conversation stays as it was
            complain(str(error))
            continue
        reply = Reasoning.after(codec, codec.template(), prompt_end(codec, answer.prompt_ids)).reply()
        message = {"role": "assistant", "content": ""}
        for field, part in reply.feed(text, last=True):
            message[field] = message.get(field, "") + part
        messages = [*turn, message]


def _print(answer: "Answer[Any]") -> str:
    pieces = []
    try:
        for piece in answer:
            pieces.append(piece if isinstance(piece, str) else f"{piece} ")
            print(pieces[-1], end="", flush=True)
    finally:
        print()
    return "".join(pieces)


def _print_json(answer: "Answer[Any]") -> None:
    pieces = []
    try:
        for piece in answer:
            pieces.append(piece if isinstance(piece, str) else "")
    finally:
        if answer.finish_reason:  # an answer that filled the context is an error, but is not lost
            print(jsonlib.dumps(_document(answer, "".join(pieces))))


def _document(answer: "Answer[Any]", text: str) -> dict[str, Any]:
    document: dict[str, Any] = {
        "text": text,
        "ids": [token.id for token in answer.tokens],
        "finish_reason": answer.finish_reason,
    }
    if scored := [asdict(token) for token in answer.tokens if token.logprob is not None]:
        document["logprobs"] = scored
    return document | answer.usage | {"guessed_tokens": answer.usage["speculated_tokens"]}


def _read(path: Path | None) -> str:
    name = "standard input" if (file := None if str(path) == "-" else path) is None else file
    try:
        with file.open("rb") if file else nullcontext(sys.stdin.buffer) as stream:
            data = stream.read(MOST_PROMPT_BYTES + 1)
    except OSError as error:
        raise ArchcError(f"cannot read {name}: {error.strerror or error}; {ONE_PROMPT}") from None
    if len(data) > MOST_PROMPT_BYTES:
        raise ArchcError(f"{name} is larger than the limit of {MOST_PROMPT_BYTES // 2**20} MiB")
    try:
        text = TextIOWrapper(BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeError:
        raise ArchcError(f"{name} is not UTF-8 text") from None
    if not text:
        raise ArchcError(f"{name} is empty; {ONE_PROMPT}")
    return text


def _tokens(text: str) -> list[int]:
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise ArchcError(f"--ids takes whole numbers, such as 5,6,7, not `{text}`") from None
