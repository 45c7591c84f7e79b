"""What a word stands for where a block is wanted: a keyword, or a declared name."""

from archc.blocks.base import Block
from archc.grammar import syntax as s
from archc.grammar.diagnostics import Code, Reported, suggest
from archc.grammar.limits import LONGEST_DERIVATION
from archc.grammar.outline import Outline
from archc.grammar.registry import kinds_of, registry
from archc.grammar.schema import base_of


class Names:
    """A declared name hides a keyword of its own category, except in its own declaration."""

    def __init__(self, outline: Outline) -> None:
        self.blocks, self.broken, self.report = outline.blocks, outline.broken, outline.report
        self._refused: set[s.Word] = set()  # so that each block derived from a faulty one costs no new search

    def resolve(self, word: s.Word, wanted: type[Block], chain: tuple[str, ...] = ()) -> tuple[type[Block], str | None]:
        """The class of the block, and its name if it is declared. `chain` holds the declarations that led here."""
        name, kinds = word.key, kinds_of(wanted)
        declaration = self._declared(name, wanted)
        if word in self._refused or (name in self.broken and name not in chain):
            raise Reported
        if name in kinds and (not declaration or chain[-1:] == (name,)):
            if len(owners := registry().owners(kinds[name])) > 1:
                message = f"`{name}` is defined by both {' and '.join(owners)}"
                raise self.report.error(
                    Code.UNKNOWN_BLOCK, message, word.span, "uninstall a package, or rename its block"
                )
            return kinds[name], None
        if not declaration:
            self._refused.add(word)
            raise self._unknown(word, wanted)
        if name in chain:
            members = sorted(chain[chain.index(name) :])
            message = f"a block derives from itself, through {', '.join(f'`{member}`' for member in members)}"
            raise self.report.error(Code.CYCLE, message, self.blocks[members[0]].name.span)
        if len(chain) > LONGEST_DERIVATION:
            raise self.report.error(Code.LIMIT, f"blocks derive more than {LONGEST_DERIVATION} deep", word.span)
        kind, _ = self.resolve(declaration.value.head, base_of(declaration.category.key), (*chain, name))
        if not issubclass(kind, wanted):
            raise self._misplaced(word, f"`{kind.keyword}` block", wanted)
        return kind, name

    def _declared(self, name: str, wanted: type[Block]) -> s.Declaration | None:
        declaration = self.blocks.get(name)
        fits = declaration and any(kind.category == declaration.category.key for kind in kinds_of(wanted).values())
        return declaration if fits else None

    def _unknown(self, word: s.Word, wanted: type[Block]) -> Reported:
        if declaration := self.blocks.get(word.key):
            return self._misplaced(word, f"block of category `{declaration.category.key}`", wanted)
        if kind := next((kind for kind in registry().blocks if kind.keyword == word.key), None):
            return self._misplaced(word, f"block of category `{kind.category}`", wanted)
        faults = (f"the entry point {entry} cannot be used: {why}" for entry, why in registry().faults.items())
        advice = "; ".join(filter(None, [*faults, suggest(word.key, self._choices(wanted))]))
        return self.report.error(Code.UNKNOWN_BLOCK, f"no block is named `{word.key}`", word.span, advice)

    def _misplaced(self, word: s.Word, actual: str, wanted: type[Block]) -> Reported:
        message = f"`{word.key}` is a {actual}, which does not belong here"
        return self.report.error(Code.WRONG_TYPE, message, word.span, suggest("", self._choices(wanted)))

    def _choices(self, wanted: type[Block]) -> list[str]:
        return [*(name for name in self.blocks if self._declared(name, wanted)), *kinds_of(wanted)]
