"""Holding a call to its operator's declaration, so that a block's author hears of a mistake where it is made."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from inspect import Parameter, signature
from traceback import extract_tb
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from archc.ir.faults import BlockError, UsageError
from archc.ir.op import Op
from archc.ir.types import Type
from archc.ir.value import Value

PLAIN = {Value: "a value", int: "a whole number", float: "a number", bool: "true or false", NoneType: "None"}
MOST_AXES = 4  # after the leading ones
NEEDED = {"definition": "its meaning in PyTorch", "portable": "its form in standard ONNX"}


def result_of(op: Op, arguments: dict[str, Any]) -> Type | tuple[Type, ...]:
    """The type that a call gives, if the operator can take its arguments."""
    if op.external:
        _check_package(op)
    for name, argument in arguments.items():
        _check_argument(op, name, argument)
    operands = list(_operands(arguments))
    try:
        if op.traits.per_token:
            leads = {operand.type.lead for _, operand in operands} - {()}
            assert len(leads) < 2, "it works token by token, so its operands must have the same leading axes"
        result = op.infer(**arguments)
        types = (type for type in (result if isinstance(result, tuple) else (result,)) if isinstance(type, Type))
        assert all(len(type.shape) <= MOST_AXES for type in types), f"a result has at most {MOST_AXES} axes"
    except (AssertionError, IndexError, ValueError, ZeroDivisionError) as error:
        given = ", ".join(f"{name} = {operand.type}" for name, operand in operands)
        reason = str(error) if isinstance(error, AssertionError) else "an operand has the wrong number of axes or size"
        reason = reason or f"it fails `{extract_tb(error.__traceback__)[-1].line}`"
        raise UsageError(f"`{op}` cannot take {given}: {reason}") from error
    if op.external:
        _check_external_call(op, dict(operands), result)
    return result


@cache
def _hints(op: Op) -> dict[str, Any]:
    return get_type_hints(op.infer, localns={"Value": Value})


def _operands(arguments: dict[str, Any]) -> Iterator[tuple[str, Value]]:
    for name, argument in arguments.items():
        if isinstance(argument, Value):
            yield name, argument
        elif isinstance(argument, tuple):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(argument) if isinstance(item, Value))


def _check_argument(op: Op, name: str, argument: Any) -> None:
    if not (hint := _hints(op).get(name)):
        raise UsageError(f"`{op}` has no argument `{name}`")
    if argument is Parameter.empty:
        raise UsageError(f"`{op}` needs `{name}`")
    if get_origin(hint) is Literal and argument not in (words := get_args(hint)):
        close = get_close_matches(str(argument), map(str, words), n=1, cutoff=0.8)
        advice = f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(map(str, words))}"
        raise UsageError(f"unknown {'function' if name == 'fn' else f'`{name}`'} `{argument}`; {advice}")
    if not _fits(argument, hint):
        given = "a value" if isinstance(argument, Value) else f"a Python {type(argument).__name__}"
        raise UsageError(f"`{op}` takes {_described(hint)} for `{name}`, and got {given}")


def _fits(argument: Any, hint: Any) -> bool:
    if get_origin(hint) in (Union, UnionType):
        return any(_fits(argument, member) for member in get_args(hint))
    if get_origin(hint) is tuple:
        return isinstance(argument, tuple) and all(_fits(item, get_args(hint)[0]) for item in argument)
    return hint not in PLAIN or isinstance(argument, {float: int | float, bool: int}.get(hint, hint))


def _described(hint: Any) -> str | None:
    """None for an annotation that an operator may not have."""
    if get_origin(hint) in (Union, UnionType):
        members = [_described(member) for member in get_args(hint)]
        return " or ".join(map(str, members)) if all(members) else None
    if get_origin(hint) is tuple:
        return (item := _described(get_args(hint)[0])) and f"a tuple, each item {item},"
    return "a word" if get_origin(hint) is Literal else "a traced function" if hint is Any else PLAIN.get(hint)


def _check_package(op: Op) -> None:
    """What an operator from outside archc must bring."""
    if others := [other for other in Op.loaded() if other.name == op.name and other is not op]:
        owner = f"`{others[0].package}`" if others[0].external else "archc"
        raise UsageError(f"the operator `{op}` is declared by both `{op.package}` and {owner}; rename one of them")
    hints = _hints(op)
    for name in signature(op.infer).parameters:
        if not _described(hints.get(name)):
            kinds = "`Value`, `int`, `float`, `bool`, a `Literal` or a tuple of one of those"
            raise BlockError.of(op.infer, f"the argument `{name}` of the operator `{op}` must be annotated as {kinds}")
    if (returned := hints.get("return")) is not Type and get_origin(returned) is not tuple:
        raise BlockError.of(op.infer, f"the operator `{op}` must be annotated to return a `Type` or a tuple of them")
    for form, meaning in NEEDED.items():
        if op.lacks(form):
            path = f"{op.package.replace('.', '/')}/{form}.py"
            raise UsageError(f"the operator `{op}` lacks {meaning}; write it as the function `{op}` in {path}")


def _check_external_call(op: Op, operands: dict[str, Value], result: Any) -> None:
    """The limits within which every target can run it."""
    results = result if isinstance(result, tuple) else (result,)
    declared = _hints(op)["return"]
    promised = 0 if declared is Type else len(results) if ... in get_args(declared) else len(get_args(declared))
    if not all(isinstance(type, Type) for type in results) or promised != len(results) * isinstance(result, tuple):
        raise BlockError.of(op.infer, f"the operator `{op}` must return the types that its annotation promises")
    if not any(len(operand.type.lead) == 2 for operand in operands.values()):
        raise UsageError(f"`{op}` needs an operand that has a value for each token")
    for name, operand in operands.items():
        if not operand.type.lead and operand.role not in (None, "exact", "ids"):
            advice = "declare it with `g.weight`, or multiply by it with `project`"
            raise UsageError(f"`{op}` cannot take a matrix for `{name}`, since a build may quantise it; {advice}")
    recurrent = [operand.type for operand in operands.values() if operand.role not in ("cache", "ring")]
    for type in results:
        if type.is_state and type in recurrent:
            recurrent.remove(type)
        elif len(type.lead) < 2:
            rule = "a result has a value for each token, or the type of an operand that is recurrent state"
            raise UsageError(f"`{op}` cannot give {type}: {rule}")
