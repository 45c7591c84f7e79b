"""A program that tells what GenAI makes of some text. It imports nothing of archc's, so any Python can run it.

Its argument is a bundle. Standard input has a JSON list of [method, arguments], and standard output gets the results.
"""

import json
import sys
from typing import Any


def answers(bundle: str, questions: list[tuple[str, list[Any]]]) -> list[Any]:
    import onnxruntime_genai

    tokenizer = onnxruntime_genai.Tokenizer(bundle)
    methods = {
        "encode": lambda text: tokenizer.encode(text).tolist(),
        "decode": tokenizer.decode,
        "render": lambda messages, tools: tokenizer.apply_chat_template(
            json.dumps(messages), **({"tools": json.dumps(tools)} if tools else {})
        ),
    }
    results = []
    for method, arguments in questions:
        try:
            results.append(methods[method](*arguments))
        except (RuntimeError, UnicodeError) as error:
            results.append({"error": str(error)})
    return results


if __name__ == "__main__":
    json.dump(answers(sys.argv[1], json.load(sys.stdin)), sys.stdout)
