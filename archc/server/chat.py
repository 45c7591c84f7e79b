"""`/v1/chat/completions`: a conversation, whose answer may be reasoning, text, JSON or tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from secrets import randbelow

from archc.runtime.generation.job import Job, Piece
from archc.runtime.generation.prompts import chat_prompt
from archc.runtime.text.reply import Markup, Reply, check_thinking, closed_by, opened_by, own_markup, prompt_end
from archc.runtime.text.tokenizer import REPLACEMENT, Codec
from archc.server.chat_request import ChatRequest, Tool
from archc.server.conversation import messages_of, options_of, with_own_tools
from archc.server.schemas import RequestError, blaming
from archc.server.service import Choice, Exchange, Json, Service, finite
from archc.server.tools.call_format import OWN_FORMAT, CallFormat, Schemas, call_id
from archc.server.tools.grammar import Grammar, check_width, is_composed
from archc.server.tools.learning import learn


@dataclass(frozen=True)
class Toolbox:
    """The tools that an answer may call."""

    format: CallFormat
    schemas: Schemas
    earlier: int  # calls in the conversation so far


def chat(service: Service, body: bytes) -> Exchange:
    request, model = ChatRequest.parse(body), service.model
    tools = [it.model_dump(exclude_none=True) for it in request.tools]
    template = model.codec.template(tools=bool(tools))
    messages, options = messages_of(request, template), options_of(request, template)
    earlier = sum(len(it.tool_calls or ()) for it in request.messages)
    format = OWN_FORMAT
    if tools or earlier or any(it.role == "tool" for it in request.messages):
        if learnt := _call_format(model.codec):
            format, options["tools"] = learnt, tools or None
        else:
            messages = with_own_tools(messages, tools)
    prompt = chat_prompt(model.codec, messages, options, model.max_context)

    schemas = _schemas(request)
    toolbox = Toolbox(format, schemas, earlier) if schemas else None
    end = prompt_end(model.codec, prompt.ids)
    reasoning = opened_by(end)
    with blaming("reasoning_effort" if request.reasoning_effort == "none" else "enable_thinking"):
        check_thinking(model.codec, template, end, options.get("enable_thinking"))
    markup = reasoning or (None if closed_by(end) else own_markup(model.codec, template))
    grammar = _grammar(request, toolbox, markup, reasoning=reasoning is not None)
    if request.top_logprobs and not request.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    logprobs = (request.top_logprobs or 0) if request.logprobs else None
    max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    jobs = service.jobs(request, prompt, max_tokens, logprobs, continues=False, grammar=grammar)
    choices = [ChatChoice(job, service, reasoning, toolbox) for job in jobs]
    return Exchange(service, request, choices, ("chat.completion", "chat.completion.chunk"))


@lru_cache(maxsize=8)
def _call_format(codec: Codec) -> CallFormat | None:
    return learn(codec.template(tools=True), [text for id in codec.text.stop_ids if (text := codec.decode([id]))])


def _schemas(request: ChatRequest) -> Schemas:
    """Of the tools that `tool_choice` allows."""
    schemas = {}
    for function in (it.function for it in request.tools):
        match schema := {"type": "object", "properties": {}, "required": []} | (function.parameters or {}):
            case {"type": "object", "properties": dict(), "required": list()} if function.name not in schemas:
                # A model should not invent arguments, though JSON Schema would allow it.
                schemas[function.name] = {"additionalProperties": is_composed(schema)} | schema
            case _:
                raise RequestError(f"the tool `{function.name}` is given twice, or takes no JSON object", "tools")
    if isinstance(choice := request.tool_choice, Tool):
        schemas = {name: it for name, it in schemas.items() if name == choice.function.name}
    if not schemas and choice not in ("auto", "none"):
        raise RequestError("`tool_choice` asks for a tool that is not in `tools`", "tool_choice")
    return {} if choice == "none" else schemas


def _grammar(
    request: ChatRequest, toolbox: Toolbox | None, markup: Markup | None, *, reasoning: bool
) -> tuple[str, str] | None:
    answers, wanted = [], request.response_format
    grammar = Grammar(strict=wanted.type == "json_schema" or any(it.function.strict for it in request.tools))
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise RequestError("`response_format` has `json_schema` if and only if that is its type", "response_format")
    if wanted.json_schema:
        check_width(wanted.json_schema.definition, "response_format")
    if wanted.type != "text" and (toolbox is None or request.tool_choice == "auto"):
        answers.append(grammar.json(wanted.json_schema.definition if wanted.json_schema else {"type": "object"}))
    if toolbox:
        for schema in toolbox.schemas.values():
            check_width(schema, "tools")
        optional = request.tool_choice == "auto" and not answers
        several = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
        # The free text before optional calls takes in any reasoning that the model begins by itself.
        inner, markup = (markup, None) if optional and not reasoning else (None, markup)
        answers.append(grammar.calls(toolbox.format, toolbox.schemas, several=several, optional=optional, markup=inner))
    if not answers:
        return None
    return grammar.source(answers, markup, reasoning=reasoning), "tools" if toolbox else "response_format"


class ChatChoice(Choice):
    def __init__(self, job: Job, service: Service, reasoning: Markup | None, toolbox: Toolbox | None) -> None:
        super().__init__(job)
        self._service, self._toolbox, self._begun = service, toolbox, False
        self._reply = Reply(reasoning, toolbox.format.trigger if toolbox else None)

    def add(self, piece: Piece) -> Json:
        delta: Json = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun = True
        for field, text in self._reply.feed(piece.text, last=piece.finish is not None):
            delta[field] = delta.get(field, "") + text
        choice = {"delta": delta, "logprobs": self._logprobs(piece)}
        if piece.finish and self._reply.calls:
            if calls := self._calls():
                delta["tool_calls"] = calls
                return choice | {"finish_reason": "tool_calls"}
            delta["content"] = delta.get("content", "") + self._reply.calls  # cut short, so not a call
        return choice

    def whole(self, deltas: Sequence[Json]) -> Json:
        parts = [it["delta"] for it in deltas]
        message: Json = {"role": "assistant", "content": "".join(it.get("content", "") for it in parts)}
        if reasoning := "".join(it.get("reasoning_content", "") for it in parts):
            message["reasoning_content"] = reasoning
        if calls := parts[-1].get("tool_calls"):
            unnumbered = [{key: it for key, it in call.items() if key != "index"} for call in calls]
            message |= {"content": message["content"] or None, "tool_calls": unnumbered}
        logprobs = deltas[0]["logprobs"] and {"content": [item for it in deltas for item in it["logprobs"]["content"]]}
        return {"message": message, "logprobs": logprobs}

    def _calls(self) -> list[Json]:
        toolbox, calls = self._toolbox, []
        assert toolbox
        for index, (name, arguments) in enumerate(toolbox.format.parse(self._reply.calls, toolbox.schemas) or ()):
            number = toolbox.earlier + index if toolbox.format.named_ids else randbelow(10**9)
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            id = call_id(toolbox.format, name, str(number))
            calls.append({"index": index, "id": id, "type": "function", "function": function})
        return calls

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
