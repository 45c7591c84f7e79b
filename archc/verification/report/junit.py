"""JUnit XML."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring


class Test(NamedTuple):
    name: str
    outcome: Literal["failure", "error", "skipped"] | None = None  # None if it passed
    message: str = ""
    details: str | None = None


def suite(name: str, tests: Sequence[Test], properties: Mapping[str, str]) -> str:
    outcomes = Counter(test.outcome for test in tests)
    counts = {"failures": outcomes["failure"], "errors": outcomes["error"], "skipped": outcomes["skipped"]}
    root = Element("testsuites")
    element = SubElement(
        root, "testsuite", {key: str(n) for key, n in counts.items()}, name=name, tests=str(len(tests))
    )
    listed = SubElement(element, "properties")
    for key, value in properties.items():
        SubElement(listed, "property", name=key, value=value)
    for test in tests:
        case = SubElement(element, "testcase", classname=name, name=test.name)
        if test.outcome:
            SubElement(case, test.outcome, message=test.message).text = test.details
    indent(root)
    # XML has no way to write these characters, which a path may hold.
    return re.sub("[\0-\b\v\f\x0e-\x1f\ud800-\udfff]", "\ufffd", tostring(root, encoding="unicode"))
