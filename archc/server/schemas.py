"""The bodies of requests. A parameter that is not listed here is refused by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from archc.errors import ArchcError

MOST_CHOICES, MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 16, 20, 32, 256
MOST_PROPERTIES = 5000  # of one object in a schema; llguidance's time to compile one is quadratic in them

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or each bad item gets an error, a thousand times its size
Count = Annotated[int, Field(ge=0)]
Logprobs = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]


class RequestError(ArchcError):
    """A refusal, with its HTTP status, the parameter that caused it, and the code that clients may look for."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        """In OpenAI's form."""
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name the parameter in a refusal that comes from the runtime."""
    try:
        yield
    except ArchcError as error:
        raise RequestError(str(error), param) from None


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _pruned(cls, data: Any) -> Any:
        """Null is absent. Of the keys that will be refused, only the first is kept, since each would get an error."""
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        if cls.model_config.get("extra") == "forbid":
            known = {field.alias or name for name, field in cls.model_fields.items()}
            for key in [key for key in given if key not in known][1:]:
                del given[key]
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as errors:
            # Of a union's errors, the deepest is about the form that was meant.
            found = errors.errors(include_input=False)
            error = max(found, key=lambda error: (len(error["loc"]), error["type"] != "model_type"))
        path = [str(part) for part in error["loc"] if isinstance(part, int) or not _names_a_type(part)]
        if error["type"] == "extra_forbidden":
            raise RequestError(f"the parameter `{'.'.join(path)[:200]}` is not implemented", path[0][:200])
        subject = f"`{'.'.join(path)[:200]}`" if path else "the body"
        raise RequestError(f"{subject} is not valid: {error['msg']}", path[0] if path else None)


def _names_a_type(part: str) -> bool:
    """pydantic puts the member of a union into an error's path."""
    return part in ("str", "int", "constrained-str", "Tool") or "[" in part


class StreamOptions(Strict):
    model_config = ConfigDict(extra="ignore")  # the others shape the stream, and cannot change the answer

    include_usage: bool = False


class Labels(Strict):
    """Parameters that cannot change an answer. OpenAI routes, bills, caches and files requests by them."""

    model: str = ""  # there is only one, so any name means it
    user: str = ""
    safety_identifier: str = ""
    metadata: dict[str, Any] = {}
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = {}
    store: bool = False  # nothing is stored either way


class Request(Labels):
    """What chats and completions both take. A sampling option that is None takes the bundle's default."""

    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float], Field(fail_fast=True)] = {}
    seed: int | None = None
    ignore_eos: bool = False
    return_token_ids: bool = False
    modalities: Items[Literal["text"]] = []
    prediction: dict[str, Any] = {}  # a guess at the answer, which could change only its speed
    verbosity: Literal["medium"] = "medium"


class CompletionRequest(Request):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Count = 16
    echo: bool = False
    logprobs: Logprobs | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
