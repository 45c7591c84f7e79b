"""`/v1/chat/completions`: a conversation, whose answer may be reasoning, text, JSON or tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from secrets import randbelow

from archc.runtime.generation.job import Job, Piece
from archc.runtime.generation.prompts import chat_prompt
from archc.runtime.text.reply import CONTENT, HARMONY, REASONING, Reasoning, Reply, check_thinking, prompt_end
from archc.runtime.text.tokenizer import REPLACEMENT
from archc.server.chat_request import ChatRequest, Tool
from archc.server.conversation import messages_of, options_of, with_tools
from archc.server.schemas import RequestError, blaming
from archc.server.service import Choice, Exchange, Json, Service, finite
from archc.server.tools.call_format import HARMONY_FORMAT, OWN_FORMAT, CallFormat, Schemas
from archc.server.tools.grammar import Allowed, grammar_of
from archc.server.tools.harmony import harmony_grammar, split_harmony_calls
from archc.server.tools.learning import support_of
from archc.server.tools.reading import split_calls
from archc.server.tools.schema import COMBINATIONS, check_width


@dataclass(frozen=True, kw_only=True)
class Toolbox:
    """The tools that an answer may call."""

    format: CallFormat
    schemas: Schemas
    earlier: int  # calls in the conversation so far
    several: bool
    follows_text: bool  # not if the text is JSON, whose strings may hold anything

    def read(self, text: str) -> tuple[str, list[Json]]:
        """The text that is no call, and the calls as a stream has them."""
        format, calls = self.format, []
        rest, found = split_harmony_calls(text) if format is HARMONY_FORMAT else split_calls(text, format, self.schemas)
        for index, call in enumerate(found if self.several else found[:1]):
            id = format.call_id(call.name, self.earlier + index if format.named_ids else randbelow(10**9))
            calls.append({"index": index, "id": id, "type": "function", "function": call._asdict()})
        return rest, calls


def chat(service: Service, body: bytes) -> Exchange:
    request, model = ChatRequest.parse(body), service.model
    if request.top_logprobs and not request.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    schemas, tools = _schemas(request), [tool.model_dump(exclude_none=True) for tool in request.tools]
    template = model.codec.template(tools=bool(tools))
    messages, options, format = messages_of(request, template), options_of(request, template), OWN_FORMAT
    earlier = sum(len(message.tool_calls or ()) for message in request.messages)
    if tools or earlier or any(message.role == "tool" for message in request.messages):
        support = support_of(model.codec)
        messages, tool_options = with_tools(messages, tools, support, model.codec.markers)
        options, format = options | tool_options, support.format
    prompt = chat_prompt(model.codec, messages, options, model.max_context)
    reasoning = Reasoning.after(model.codec, template, end := prompt_end(model.codec, prompt.ids))
    with blaming("reasoning_effort" if request.reasoning_effort == "none" else "enable_thinking"):
        check_thinking(model.codec, template, end, options.get("enable_thinking"))

    logprobs = (request.top_logprobs or 0) if request.logprobs else None
    max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    new_jobs = partial(service.jobs, request, prompt, max_tokens, logprobs, continues=False)
    allowed, wanted = _allowed(request, schemas), request.response_format.json_schema
    try:
        jobs = new_jobs(grammar=_grammar(allowed, reasoning, format))
    except RequestError as error:
        if error.status != 400 or wanted is None or wanted.strict:
            raise
        jobs = new_jobs(grammar=_grammar(replace(allowed, strict_json=False), reasoning, format))

    toolbox = Toolbox(
        format=format, schemas=schemas, earlier=earlier, several=allowed.several, follows_text=allowed.json is None
    )
    choices = []
    for job in jobs:
        job.reply = reasoning.reply(format.triggers(schemas) if schemas else (), job.stops)
        choices.append(ChatChoice(job, service, job.reply, toolbox))
    return Exchange(service, request, choices, ("chat.completion", "chat.completion.chunk"))


def _schemas(request: ChatRequest) -> Schemas:
    """Of the tools that `tool_choice` allows."""
    schemas = {}
    for function in (tool.function for tool in request.tools):
        schema = function.parameters or {"properties": {}}
        types = given if isinstance(given := schema.get("type", "object"), list) else [given]
        if function.name in schemas or "object" not in types:
            raise RequestError(f"the tool `{function.name}` is given twice, or takes no JSON object", "tools")
        schemas[function.name] = schema | {"type": "object"}
    if isinstance(choice := request.tool_choice, Tool):
        schemas = {name: schema for name, schema in schemas.items() if name == choice.function.name}
    if not schemas and choice not in ("auto", "none"):
        raise RequestError("`tool_choice` asks for a tool that is not in `tools`", "tool_choice")
    return {} if choice == "none" else schemas


def _allowed(request: ChatRequest, schemas: Schemas) -> Allowed:
    wanted, json = request.response_format, None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise RequestError("`response_format` has `json_schema` if and only if that is its type", "response_format")
    must_call = request.tool_choice not in ("auto", "none")
    if wanted.type != "text" and not must_call:
        json = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
        check_width(json, "response_format")
    strict = {tool.function.name for tool in request.tools if tool.function.strict} & schemas.keys()
    for schema in schemas.values() if must_call or strict or json is not None else ():
        check_width(schema, "tools")
    return Allowed(
        text=json is None and not must_call,
        json=json,
        tools={name: (_closed if must_call or name in strict else _free)(schema) for name, schema in schemas.items()},
        strict_tools=strict,
        several=request.parallel_tool_calls and not isinstance(request.tool_choice, Tool),
    )


def _closed(schema: Json) -> Json:
    """A model should not invent arguments beside those that a tool lists, though JSON Schema would allow it."""
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict) or schema.keys() & {"additionalProperties", "patternProperties", *COMBINATIONS}:
        return schema
    names = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    unlisted: Json = {name: {} for name in names if name not in properties}
    return schema | {"properties": properties | unlisted, "additionalProperties": False}


def _free(schema: Json) -> Json:
    """Any arguments, for a tool that is in a grammar only because the request constrains something else."""
    names = schema["properties"] if isinstance(schema.get("properties"), dict) else ()
    return {"type": "object", "properties": {name: {} for name in names}}


def _grammar(allowed: Allowed, reasoning: Reasoning, format: CallFormat) -> tuple[str, str] | None:
    """Its source and the parameter that asks for it, if any does."""
    if allowed.text and not allowed.strict_tools:
        return None
    source = harmony_grammar(allowed) if HARMONY in reasoning.markups else grammar_of(allowed, reasoning, format)
    return source, "tools" if allowed.json is None or allowed.strict_tools else "response_format"


class ChatChoice(Choice):
    def __init__(self, job: Job, service: Service, reply: Reply, toolbox: Toolbox) -> None:
        super().__init__(job)
        self._service, self._reply, self._toolbox = service, reply, toolbox
        self._begun = self._has_text = False

    def add(self, piece: Piece) -> Json:
        delta: Json = {} if self._begun else {"role": "assistant", CONTENT: ""}
        self._begun, self._has_text = True, self._has_text or bool(piece.text)
        text, calls = self._end() if piece.finish else ("", [])
        parts = {REASONING: piece.reasoning, CONTENT: piece.text + text, "tool_calls": calls}
        choice = {
            "delta": delta | {key: part for key, part in parts.items() if part},
            "logprobs": self._logprobs(piece),
        }
        return choice | {"finish_reason": "tool_calls"} if calls and piece.finish == "stop" else choice

    def whole(self, deltas: Sequence[Json]) -> Json:
        parts = [delta["delta"] for delta in deltas]
        message: Json = {"role": "assistant", CONTENT: "".join(part.get(CONTENT, "") for part in parts)}
        if reasoning := "".join(part.get(REASONING, "") for part in parts):
            message[REASONING] = reasoning
        if calls := parts[-1].get("tool_calls"):
            unnumbered = [{key: value for key, value in call.items() if key != "index"} for call in calls]
            message |= {CONTENT: message[CONTENT] or None, "tool_calls": unnumbered}
        entries = deltas[0]["logprobs"] and [entry for delta in deltas for entry in delta["logprobs"]["content"]]
        return {"message": message, "logprobs": None if entries is None else {"content": entries}}

    def _end(self) -> tuple[str, list[Json]]:
        """The text and the calls in what was held back."""
        held, toolbox = self._reply.calls, self._toolbox
        if not held or (self._has_text and not toolbox.follows_text and toolbox.format is not HARMONY_FORMAT):
            return held, []
        text, calls = toolbox.read(held)
        return text.lstrip() if calls and not self._has_text else text, calls

    def _logprobs(self, piece: Piece) -> Json | None:
        if self.job.sampler.settings.logprobs is None:
            return None
        if (token := piece.token) is None or piece.is_stop:
            return {"content": []}
        top = [self._entry(id, logprob) for id, logprob in token.top]
        return {"content": [self._entry(token.id, token.logprob) | {"top_logprobs": top}]}

    def _entry(self, id: int, logprob: float | None) -> Json:
        text = self._service.spelling(id)
        data = self._service.vocabulary().bytes[id] if REPLACEMENT in text else text.encode()
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}
