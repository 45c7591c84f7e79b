"""Merges a file, the files it derives from and the overrides into one set of statements."""

import os.path
import re
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

from archc.blocks.model import Model
from archc.grammar import syntax as s
from archc.grammar.diagnostics import Code, Report, Source, Span, suggest
from archc.grammar.limits import LARGEST_FILE, LONGEST_DERIVATION
from archc.grammar.parser import parse_file, parse_override
from archc.grammar.schema import CATEGORIES, CONSTANTS, options_of

COLUMNS = ("mixer", "ffn", "layers")
STACK_OPTIONS = ("depth", *COLUMNS)


@dataclass
class Outline:
    """A model before any name in it is looked up, so that a later change to a block reaches all its uses."""

    name: s.Word
    report: Report
    settings: list[s.Setting] = field(default_factory=list)  # of the model's options; later ones win
    blocks: dict[str, s.Declaration] = field(default_factory=dict)
    stack: dict[str, s.Setting] = field(default_factory=dict)  # by the names in STACK_OPTIONS
    inherited: set[str] = field(default_factory=set)  # columns that were written for another depth
    broken: set[str] = field(default_factory=set)  # names that a statement with an error may have meant to give

    def apply(self, statements: tuple[s.Statement, ...]) -> list[s.Setting | s.Declaration]:
        """Take in the statements of one file or override, whose order among themselves does not matter.

        Returns the settings and declarations that they come to.
        """
        flat = [part for statement in statements for part in self._flatten(statement)]
        declarations = [statement for statement in flat if isinstance(statement, s.Declaration)]
        settings = sorted(
            (statement for statement in flat if isinstance(statement, s.Setting)),
            key=lambda setting: setting.name.key.count("."),
        )
        for group in (declarations, settings):
            self.report.duplicates((setting.name.key, setting.name.span) for setting in group)
        for declaration in declarations:
            self._declare(declaration)
        self._restack({setting.name.key: setting for setting in settings if setting.name.key in STACK_OPTIONS})
        for setting in settings:
            if setting.name.key not in STACK_OPTIONS:
                self._set(setting)
        return flat

    def stack_span(self) -> Span:
        """Where to report a fault of the layers as a whole."""
        return next(self.stack[column].name.span for column in COLUMNS if column in self.stack)

    def _flatten(self, statement: s.Statement) -> list[s.Setting | s.Declaration]:
        match statement:
            case s.Broken(span):
                self.broken.update(re.findall(r"\w[\w-]*", span.text.lower())[:2])
                return []
            case s.Stack(keyword, depth, columns):
                settings = [s.Setting(replace(keyword, key="depth"), depth)] if depth else []
                return [*settings, *(part for column in columns for part in self._column(column))]
            case s.Setting(name) if name.key.startswith("stack.") and (column := statement.split()[1]):
                return self._column(column)
        return [statement]

    def _column(self, column: s.Setting | s.Broken) -> list[s.Setting | s.Declaration]:
        if isinstance(column, s.Setting):
            if (key := column.name.key) in STACK_OPTIONS:
                return [column]
            self.report.error(Code.UNKNOWN_OPTION, f"a stack has no `{key}`", column.name.span, suggest(key, COLUMNS))
        self.broken.add("stack")
        return []

    def _declare(self, declaration: s.Declaration) -> None:
        category, name, value = declaration.category, declaration.name, declaration.value
        if category.key not in CATEGORIES:
            message = f"`{category.key}` is not a category of block"
            self.report.error(Code.UNKNOWN_CATEGORY, message, category.span, suggest(category.key, CATEGORIES))
            self.broken.add(name.key)
        elif name.key in CONSTANTS or "." in name.key:
            advice = "a name has no dot, and is not `none`, `true` or `false`"
            self.report.error(Code.BAD_NAME, f"a block cannot be named `{name.key}`", name.span, advice)
            self.broken.add(name.key)
        elif (old := self.blocks.get(name.key)) and value.head.key == name.key and old.category.key == category.key:
            self.blocks[name.key] = replace(declaration, value=amended(old.value, *value.arguments))
        else:
            self.blocks[name.key] = declaration

    def _set(self, setting: s.Setting) -> None:
        name, inner = setting.split()
        old = self.blocks.get(name.key)
        if old and inner:
            self.blocks[name.key] = replace(old, value=amended(old.value, inner))
        elif name.key in options_of(Model):
            self.settings.append(setting)
        elif old and isinstance(setting.value, s.Call):
            self._declare(s.Declaration(old.category, name, setting.value))
        elif old:
            advice = f"set one of its options, as in `{name.key}.OPTION = ...`"
            self.report.error(Code.WRONG_TYPE, f"`{name.key}` is a block", setting.value.span, advice)
        elif name.key not in self.broken:
            choices = [*self.blocks, "residual"] if inner else [*options_of(Model), "depth", *self.blocks]
            message = f"the model has no {'block' if inner else 'option'} `{name.key}`"
            self.report.error(Code.UNKNOWN_OPTION, message, name.span, suggest(name.key, choices))
            self.broken.update(get_close_matches(name.key, options_of(Model), n=1))

    def _restack(self, changes: dict[str, s.Setting]) -> None:
        if "depth" in changes:
            self.inherited = set(self.stack)
        self.inherited -= set(changes)
        if "layers" in changes:
            self.stack = {name: setting for name, setting in self.stack.items() if name == "depth"}
        elif "mixer" in changes and "ffn" in changes:
            self.stack.pop("layers", None)
        self.stack |= changes


def amended(call: s.Call, *arguments: s.Setting) -> s.Call:
    return replace(call, arguments=call.arguments + arguments)


def load(path: Path, report: Report, mention: Span | None = None) -> Source:
    """The text of a file, which `mention` names if another file does."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        _check_size(str(path), len(data), report)
        return source(str(path), data.decode(), report)
    except UnicodeDecodeError:
        raise report.error(Code.UNREADABLE, f"{path} is not UTF-8 text", mention, "save it as UTF-8") from None
    except OSError as error:
        raise report.error(Code.UNREADABLE, f"cannot read {path}: {str(error.strerror).lower()}", mention) from None


def source(name: str, text: str, report: Report) -> Source:
    _check_size(name, len(text), report)
    return Source(name, re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))


def _check_size(name: str, size: int, report: Report) -> None:
    if size > LARGEST_FILE:
        raise report.error(Code.LIMIT, f"{name} is larger than {LARGEST_FILE // 1024} KiB", None)


def outline(root: Source, overrides: list[Source], report: Report) -> Outline:
    files = [parse_file(root, report)]
    seen = [Path(root.name).absolute()]
    while mention := files[-1].parent:
        path = Path(mention.source.name).parent / mention.text[1:-1]
        if path.suffix.lower() != ".arch" or not os.path.isfile(path):
            advice = "name an .arch file, relative to the folder of this one"
            raise report.error(Code.UNREADABLE, f"there is no .arch file {path}", mention, advice)
        if any(os.path.isfile(other) and path.samefile(other) for other in seen):
            raise report.error(Code.CYCLE, f"{path} derives from itself", mention)
        if len(files) > LONGEST_DERIVATION:
            raise report.error(Code.LIMIT, f"files derive from each other more than {LONGEST_DERIVATION} deep", mention)
        seen.append(path)
        files.append(parse_file(load(path, report, mention), report))
    merged = Outline(files[0].name, report)
    for file in reversed(files):
        merged.apply(file.statements)
    changes = [change for override in overrides for change in merged.apply(parse_override(override, report))]
    _refuse_undoing(changes, report)
    return merged


def _refuse_undoing(changes: list[s.Setting | s.Declaration], report: Report) -> None:
    """An override may refine an earlier one, but it must not replace it."""
    given: list[str] = []
    for change in changes:
        name, value = change.name, change.value
        keys = [name.key]
        if isinstance(value, s.Call) and value.head.key == name.key:  # it only changes some of the block's options
            keys = [f"{name.key}.{argument.name.key}" for argument in value.arguments]
        replaced = tuple(f"{key}." for key in (COLUMNS if keys == ["layers"] else keys))
        if lost := next((key for key in given if f"{key}.".startswith(replaced)), None):
            message = f"`{lost}` is set twice" if lost in keys else f"this undoes the earlier `--set {lost}`"
            advice = "give each option once, and set a block before its options"
            report.error(Code.DUPLICATE, message, name.span, advice)
        given += keys
