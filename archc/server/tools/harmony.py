"""The calls of gpt-oss, whose format is called harmony. Each is a message with a header that names its recipient.

OpenAI's library for the format downloads a vocabulary of its own, and cannot be given the bundle's.
"""

import re

from archc.runtime.text.reply import ANALYSIS, HARMONY, HEADER_END, MESSAGE_ENDS, RECIPIENT
from archc.server.tools.call_format import HARMONY_FORMAT, Call, escaped
from archc.server.tools.grammar import Allowed
from archc.server.tools.reading import ValueReader, object_of
from archc.server.tools.rules import Rules, either, quoted

CHANNEL = escaped("<|channel|>")
# The end of a header. The template and the model each have their own way to name the content's type.
CONTENT_TYPE = f"(?: ?{escaped('<|constrain|>')} ?(?:json|JSON)| json| code)? ?{escaped(HEADER_END)}"


def split_harmony_calls(text: str) -> tuple[str, list[Call]]:
    """The text that is no call, and the calls. The body of one that is not whole stays text."""
    texts, calls = [], []
    for message in re.split("|".join(map(re.escape, MESSAGE_ENDS)), text):
        header, _, body = message.partition(HEADER_END)
        reader, recipient = ValueReader(body.strip() or "{}"), RECIPIENT.search(header)
        arguments = reader.attempt(reader.members) if recipient and body else None
        if recipient and arguments is not None and reader.at == len(reader.text):
            calls.append(Call(recipient[1], object_of(arguments)))
        elif recipient or ANALYSIS not in header:
            texts.append(body)
    return "\n\n".join(filter(None, texts)), calls


def harmony_grammar(allowed: Allowed) -> str:
    """Reasoning and then an answer, or a call that a preamble may announce."""
    rules, answers = Rules(), []
    to_next = f"{rules.until(quoted(HARMONY.end))} {quoted('<|start|>assistant')}"
    thoughts = f"({quoted(HARMONY.start)} {to_next})*"
    preamble = f"({quoted('<|channel|>commentary' + HEADER_END)} {to_next} {thoughts})?"
    final = f"/{CHANNEL}final{CONTENT_TYPE}/"
    if allowed.json is not None:
        answers.append(f"{final} {allowed.json_rule(rules)}")
    if allowed.text:  # a further message could be a call that nothing constrains
        answers.append(f"{preamble} {final} {rules.without(HEADER_END)}")
    for name, schema in allowed.tools.items():
        recipient, channel = escaped(f" to=functions.{name}"), f"{CHANNEL}(?:commentary|analysis)"
        header = f"/(?:{recipient}{channel}|{channel}{recipient}){CONTENT_TYPE}/"
        answers.append(f"{rules.rule(preamble)} {header} {allowed.values(rules, name, HARMONY_FORMAT).value(schema)}")
    return rules.source(f"{thoughts} {either(answers)}")
