"""`archc serve`."""

import sys
from typing import Annotated

from typer import Option

from archc.cli.common import BundleArgument, ChatTemplateFile, Device, Threads, counted
from archc.cli.generating import DraftBundle, Guesses, NoSpeculation, open_session
from archc.errors import ArchcError
from archc.install import not_installed


def serve(
    bundle: BundleArgument,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="ARCHC_API_KEY", help="The key that clients must send.")] = None,
    parallel: Annotated[int, Option(min=1, help="Answers that are generated at once.")] = 16,
    queue: Annotated[int, Option(min=0, help="Answers that may wait for their turn.")] = 256,
    max_body: Annotated[int, counted("The most bytes in a request's body.")] = 8 * 2**20,
    prefix_memory: Annotated[int, counted("Bytes kept for later prompts to reuse; 0 reuses nothing.")] = 4 * 2**30,
    draft: DraftBundle = None,
    no_speculation: NoSpeculation = False,
    guesses: Guesses = None,
    chat_template: ChatTemplateFile = None,
    threads: Threads = None,
    device: Device = None,
) -> None:
    """Serve a bundle over OpenAI's HTTP API."""
    from archc.runtime.loading import follow

    follow(bundle)
    try:
        from archc.server import listen
        from archc.server.app import Limits, create_app
    except ModuleNotFoundError as error:
        raise not_installed(error, "serve") from None
    # HTTP drops the whitespace around a header, so no client could send a key that kept a file's line ending.
    if api_key is not None and not (api_key := api_key.strip()):
        raise ArchcError("--api-key is empty")
    with listen.bind(host, port) as listener:
        local = listen.is_loopback(listener)
        model, scheduler = open_session(
            bundle, draft, no_speculation, guesses, chat_template, threads, device, rows=parallel, memory=prefix_memory
        )
        app = create_app(
            model, scheduler, Limits(requests=parallel + queue, body_bytes=max_body, api_key=api_key, local=local)
        )
        if not model.has_tokenizer:
            print("note: this bundle has no tokenizer, so it takes only token ids, at /v1/completions", file=sys.stderr)
        elif model.codec.text.chat_template is None:
            print("note: this bundle has no chat template, so it serves only /v1/completions", file=sys.stderr)
        if not local and api_key is None:
            print("warning: without --api-key, anyone who can reach this address can use the model", file=sys.stderr)
        listener.listen()
        print(f"serving {model.bundle.name} at {listen.url_of(listener)}/v1", file=sys.stderr, flush=True)
        listen.run(app, listener, model.runner.ended)
