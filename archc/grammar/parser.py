"""Text to syntax tree, going on after a syntax error so that one run reports them all."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedToken, v_args
from lark.exceptions import VisitError
from lark.parsers.lalr_interactive_parser import InteractiveParser

from archc.grammar import syntax as s
from archc.grammar.diagnostics import Code, Report, Reported, Source, Span
from archc.grammar.limits import DEEPEST_NESTING
from archc.grammar.tokens import NESTING, end_after, with_statement_ends

BRACES = {"LBRACE": 1, "RBRACE": -1}
DESCRIPTIONS = {
    "WORD": "a name",
    "NUMBER": "a number",
    "STRING": "a quoted path",
    "_END": "the end of the line",
    "$END": "the end of the file",
}


@cache
def _grammar() -> Lark:
    return Lark.open("arch.lark", rel_to=__file__, parser="lalr", lexer="basic", start=["file", "override"])


def parse_file(source: Source, report: Report) -> s.File:
    return _Parser(source, report, "file").run()


def parse_override(source: Source, report: Report) -> tuple[s.Statement, ...]:
    return _Parser(source, report, "override").run()


class _Parser:
    def __init__(self, source: Source, report: Report, start: str) -> None:
        self.builder, self.report = _TreeBuilder(source, report), report
        self.parser: InteractiveParser = _grammar().parse_interactive(start=start)
        self.tokens = list(with_statement_ends(_grammar().lex(source.text)))
        self.last = self.tokens[-1] if self.tokens else Token("_END", "", 0, 1, end_pos=0)
        if start == "override":
            self.tokens.append(end_after(self.last))

    def run(self) -> Any:
        self._limit_nesting()
        tokens = iter(self.tokens)
        first: Token | None = None  # of the current statement
        for token in tokens:
            first = first or token
            if token.type == "_END" and "$END" in self.parser.choices():
                continue
            if not self._feed(token):
                token = self._recover(first, token, tokens)
            if token.type in ("_END", "LBRACE"):
                first = None
        try:
            return self.builder.transform(self.parser.feed_token(self._close()))
        except VisitError as error:
            raise error.orig_exc from None

    def _limit_nesting(self) -> None:
        depth = 0
        for token in self.tokens:
            depth = 0 if token.type == "_END" else depth + NESTING.get(token.type, 0)
            if depth > DEEPEST_NESTING:
                raise self._error(token, f"brackets nest more than {DEEPEST_NESTING} deep", code=Code.LIMIT)

    def _feed(self, token: Token) -> bool:
        if token.type == "STRAY":
            self._error(token, f"unexpected character `{token}`", _hint(token, set()))
            return False
        try:
            self.parser.feed_token(token)
        except UnexpectedToken:
            self._unexpected(token)
            return False
        return True

    def _recover(self, first: Token, token: Token, tokens: Iterator[Token]) -> Token:
        """Put a `broken` statement in place of the one that holds `token`, and return its end."""
        state = self.parser.parser_state
        while "STRAY" not in self.parser.choices():
            if not state.value_stack:
                raise Reported
            state.state_stack.pop()
            state.value_stack.pop()
        braces = BRACES.get(token.type, 0)
        while token.type != "_END" or braces > 0:
            if (following := next(tokens, None)) is None:
                raise Reported
            token, braces = following, braces + BRACES.get(following.type, 0)
        self.parser.feed_token(Token("STRAY", "", first.start_pos, first.line, end_pos=token.end_pos))
        self.parser.feed_token(token)
        return token

    def _close(self) -> Token:
        """Supply the closing braces that are missing, and return the end of the text."""
        end = end_after(self.last, "$END")
        for _ in range(sum(BRACES.get(token.type, 0) for token in self.tokens)):
            self._error(end, "the file ends inside a `{`", "add the missing `}`")
            for kind in ("_END", "RBRACE"):
                if kind in self._accepted():
                    self.parser.feed_token(end_after(self.last, kind))
        if "$END" not in self._accepted():
            self._unexpected(end)
            raise Reported
        return end

    def _accepted(self) -> set[str]:
        return self.parser.accepts() - {"STRAY"}

    def _unexpected(self, token: Token) -> None:
        accepted = self._accepted()
        names = sorted(
            DESCRIPTIONS.get(kind) or f"`{_grammar().get_terminal(kind).pattern.value}`" for kind in accepted
        )
        expected = " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
        found = f"`{token}`" if token else DESCRIPTIONS[token.type]
        self._error(token, f"expected {expected}, found {found}", _hint(token, accepted))

    def _error(self, token: Token, message: str, help: str = "", code: Code = Code.SYNTAX) -> Exception:
        return self.report.error(code, message, self.builder.span(token), help)


def _hint(token: Token, accepted: set[str]) -> str:
    if "MODEL" in accepted:
        return "a file is `model NAME { ... }`"
    if accepted == {"$END"}:
        return "a file holds one model; look for an extra `}` above"
    if token.type == "_END" and accepted & {"RPAR", "RSQB"}:
        return "a bracket is still open"
    if token.type in ("MODEL", "FROM", "STACK", "THEN") and "WORD" in accepted:
        return f"`{token}` is a reserved word"
    if token.type == "STRING" or "STRING" in accepted or token in ("'", '"'):
        return 'only the path after `from` is quoted, as in `from "base.arch"`'
    if "EQUAL" in accepted:
        return "write an option as `name = value`, and a block as `category name = keyword(...)`"
    if token.type == "WORD" and accepted & {"RPAR", "RSQB"}:
        return "put a comma before it"
    return ""


@v_args(inline=True)
class _TreeBuilder(Transformer):
    """One method for each rule of the grammar."""

    def __init__(self, source: Source, report: Report) -> None:
        super().__init__(visit_tokens=False)
        self.source, self.report = source, report

    def span(self, token: Token) -> Span:
        return Span(self.source, token.start_pos or 0, token.end_pos or 0, token.line or 1)

    def word(self, token: Token) -> s.Word:
        return s.Word(self.span(token), token.lower())

    def file(self, name: Token, parent: Token | None, *statements: s.Statement) -> s.File:
        return s.File(self.word(name), self.span(parent) if parent else None, statements)

    def override(self, *statements: s.Statement) -> tuple[s.Statement, ...]:
        return statements

    def setting(self, name: Token, value: s.Node) -> s.Setting:
        return s.Setting(self.word(name), value)

    argument = setting

    def declaration(self, category: Token, name: Token, value: s.Call) -> s.Declaration:
        return s.Declaration(self.word(category), self.word(name), value)

    def stack(self, keyword: Token, depth: Token | None, *columns: s.Setting | s.Broken) -> s.Stack:
        return s.Stack(self.word(keyword), self.number(depth) if depth else None, columns)

    def broken(self, token: Token) -> s.Broken:
        return s.Broken(self.span(token))

    def call(self, head: Token, *arguments: s.Setting) -> s.Call:
        self.report.duplicates((argument.name.key, argument.name.span) for argument in arguments)
        return s.Call(self.span(head), self.word(head), arguments)

    def number(self, token: Token) -> s.Number:
        return s.Number(self.span(token))

    def sequence(self, *parts: s.Node) -> s.Node:
        return s.Phases(parts[0].span.to(parts[-1].span), parts) if parts[1:] else parts[0]

    def listing(self, *parts: s.Node) -> s.Node:
        return s.Listing(parts[0].span.to(parts[-1].span), parts) if parts[1:] else parts[0]

    def run(self, term: s.Node, count: s.Number) -> s.Run:
        return s.Run(term.span.to(count.span), term, count)

    def ratio(self, terms: tuple[s.Node, ...], *counts: s.Number) -> s.Node:
        span = terms[0].span.to(counts[-1].span)
        if len(terms) != len(counts):
            message = f"this ratio has {len(terms)} terms and {len(counts)} count{'s' * (len(counts) > 1)}"
            self.report.error(Code.BAD_STACK, message, span, "give each term a count, as in `a : b = 3 : 1`")
            return s.Broken(span)
        return s.Group(span, tuple(map(self.run, terms, counts)))

    def terms(self, *terms: s.Node) -> tuple[s.Node, ...]:
        return terms

    def pair(self, mixer: s.Call, ffn: s.Call) -> s.Pair:
        return s.Pair(mixer.span.to(ffn.span), mixer, ffn)

    def group(self, *parts: s.Node) -> s.Group:
        return s.Group(parts[0].span.to(parts[-1].span), parts)

    numbers = group
