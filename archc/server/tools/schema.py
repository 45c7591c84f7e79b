"""What a JSON schema says of a value, with its references and combinations resolved."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from archc.server.schemas import MOST_PROPERTIES, RequestError

Plain = dict[str, Any]  # a schema that has only keywords of `FORMS`, each well formed, and no combination

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
COMBINATIONS = ("$ref", "allOf", "anyOf", "oneOf")
FORMS: dict[str, Any] = {
    "type": str | list,
    "enum": list,
    "const": object,
    "properties": dict,
    "required": list,
    "additionalProperties": dict | bool,
    "items": dict | bool,
    "pattern": str,
    "format": str,
    "multipleOf": int | float,
    **dict.fromkeys(BOUNDS, int | float),
    **dict.fromkeys(COUNTS, int),
}
# The other keywords that limit a value. Any that is in neither list is an annotation.
BEYOND = {
    *("oneOf", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "unevaluatedProperties", "unevaluatedItems"),
    *("prefixItems", "additionalItems", "contains", "minContains", "maxContains", "uniqueItems"),
}
MOST_STEPS = 200_000  # for one root, since a schema may refer to itself, and combinations multiply


class InexactError(Exception):
    """Plain schemas cannot say exactly what this one does. The argument is the keyword at fault."""


class Resolver:
    """Resolves the parts of `root`. Unless `exact`, it passes over whatever it cannot follow."""

    def __init__(self, root: dict[str, Any], *, exact: bool = False) -> None:
        self.root, self.exact, self._steps = root, exact, 0

    def alternatives(self, schema: Any) -> list[Plain]:
        """Plain schemas, of which a value must meet one."""
        found: list[Plain] = []
        pending: list[tuple[Plain, list[Any]]] = [({}, [schema])]  # what is merged so far, and what is still to be
        while pending:
            plain, parts = pending.pop()
            self._steps += 1 + len(parts) + len(plain.get("properties", ()))
            if self._steps > MOST_STEPS:
                self.pass_over("$ref")
                return [{}]
            if not parts:
                found.append(plain)
            elif isinstance(part := parts[0], dict):
                merged, rest = self._merged(plain, part), [*self._parts_of(part), *parts[1:]]
                pending += [(merged, [option, *rest]) for option in reversed(self._list(part, "anyOf") or [True])]
            elif part is not False:
                pending.append((plain, parts[1:]))
        return [plain for plain in found if types_of(plain)]

    def pass_over(self, keyword: str) -> None:
        if self.exact:
            raise InexactError(keyword)

    def standalone(self, schema: Any) -> dict[str, Any]:
        """A part with the definitions that it reaches. With all of them in every part, a grammar would be quadratic."""

        def copied(part: Any) -> Any:
            if not isinstance(part, dict):
                return part
            return deepcopy({key: value for key, value in part.items() if key not in ("$defs", "definitions", "$id")})

        names, definitions = dict[str, str](), dict[str, Any]()
        pending = [top := copied(schema if isinstance(schema, dict) else {"allOf": [schema]})]
        while pending:
            for part in objects_in(pending.pop()):
                if (target := self._target(reference := part.get("$ref", ""))) is None:
                    continue
                if reference not in names:
                    names[reference] = name = f"part{len(names)}"
                    definitions[name] = copied(target)
                    pending.append(definitions[name])
                part["$ref"] = f"#/$defs/{names[reference]}"
        return top | {"$defs": definitions}

    def _parts_of(self, schema: dict[str, Any]) -> list[Any]:
        """The other schemas that a value of this one must meet, but for its `anyOf`."""
        parts = [*self._list(schema, "allOf"), *([{"anyOf": schema["oneOf"]}] if "oneOf" in schema else [])]
        if "$ref" in schema:
            if (target := self._target(schema["$ref"])) is None:
                self.pass_over("$ref")
            parts.append(target)
        return parts

    def _target(self, reference: Any) -> Any:
        if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
            return None
        target: Any = self.root
        try:
            for step in unquote(reference).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return target

    def _list(self, schema: dict[str, Any], keyword: str) -> list[Any]:
        if isinstance(options := schema.get(keyword), list) and options:
            return options
        if keyword in schema:
            self.pass_over(keyword)
        return []

    def _merged(self, first: Plain, schema: dict[str, Any]) -> Plain:
        second: Plain = {}
        for keyword, value in schema.items():
            if keyword in FORMS and _is_well_formed(keyword, value):
                second[keyword] = value
            elif keyword in FORMS or keyword in BEYOND:
                self.pass_over(keyword)
        if "const" in second:
            if "enum" in second:
                self.pass_over("const")
            second["enum"] = [second.pop("const")]
        if "patternProperties" in schema or "prefixItems" in schema:  # these two then apply only to the rest
            second = {key: value for key, value in second.items() if key not in ("additionalProperties", "items")}
        merged = second | first
        for keyword in first.keys() & second.keys():
            ours, theirs = first[keyword], second[keyword]
            if keyword == "required":
                merged[keyword] = list(dict.fromkeys(ours + theirs))
            elif keyword == "properties":
                both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
                merged[keyword] = ours | theirs | both
            elif keyword == "type":
                merged[keyword] = [type for type in _named_types(first) if type in _named_types(second)]
            elif ours != theirs:
                self.pass_over(keyword)
        for side in (first, second):  # it knows only the properties that stand beside it
            limits_others = side.get("additionalProperties", True) is not True
            if limits_others and len(side.get("properties", ())) < len(merged.get("properties", ())):
                self.pass_over("additionalProperties")
        return merged


def types_of(plain: Plain) -> list[str]:
    """The `TYPES` that it allows. Where it allows any number, "integer" is among them."""
    types = _named_types(plain)
    if "enum" not in plain:
        return types
    listed = {type_of(value) for value in plain["enum"]}
    return [type for type in types if type in listed]


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return "integer" if isinstance(value, float) and value.is_integer() else names.get(type(value), "null")


def check_width(schema: dict[str, Any], param: str) -> None:
    """Refuse an object with more than `MOST_PROPERTIES`. `param` is the request's parameter that has the schema."""
    for part in objects_in(schema):
        for names in (part.get("properties"), part.get("required")):
            if isinstance(names, dict | list) and len(names) > MOST_PROPERTIES:
                raise RequestError(
                    f"an object in `{param}` has {len(names):,} properties, and the limit is {MOST_PROPERTIES:,}", param
                )


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Every JSON object at any depth of a value."""
    pending = [value]
    while pending:
        match pending.pop():
            case dict(found):
                yield found
                pending += found.values()
            case list(items):
                pending += items


def _named_types(plain: Plain) -> list[str]:
    named = [given] if isinstance(given := plain.get("type", TYPES), str) else given
    return [type for type in TYPES if type in named or (type == "integer" and "number" in named)]


def _is_well_formed(keyword: str, value: Any) -> bool:
    if not isinstance(value, FORMS[keyword]):
        return False
    if keyword == "type":
        return all(type in TYPES for type in ([value] if isinstance(value, str) else value))
    if keyword == "required":
        return all(isinstance(key, str) for key in value)
    return keyword not in (*BOUNDS, *COUNTS) or (not isinstance(value, bool) and (keyword in BOUNDS or value >= 0))
