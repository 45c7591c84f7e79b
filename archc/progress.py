"""How long work, such as a build, reports what it is doing."""


class Progress:
    """Shows only what was asked for. The command line's subclass shows everything."""

    def say(self, line: str) -> None:
        """A fact about the work."""

    def status(self, doing: str) -> None:
        """What is being done now."""

    def expect(self, total: int | None) -> None:
        """How much work lies ahead, such as bytes to write, if that is known."""

    def advance(self, done: int) -> None:
        """Some more of it is done. Any thread may call this."""

    def dump(self, listing: str) -> None:
        print(listing)
