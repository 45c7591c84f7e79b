"""Progress, on standard error: a live line on a terminal, and an occasional plain line elsewhere."""

import sys
from threading import Event, Thread
from typing import Self

from rich import progress as rich
from rich.console import Console

from archc.progress import Progress

QUIET_SECONDS = 15  # between lines in a log


class Display(Progress):
    def __init__(self) -> None:
        console = Console(stderr=True, soft_wrap=True)
        self._bar = rich.Progress(
            rich.SpinnerColumn(),
            rich.TextColumn("{task.description}", markup=False),
            rich.TaskProgressColumn(),
            rich.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, visible=False)
        self._ended = Event()

    def __enter__(self) -> Self:
        self._bar.start()
        if self._bar.disable:
            Thread(target=self._log, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if not self._bar.disable:
            self._bar.stop()

    def say(self, line: str) -> None:
        print(line, flush=True)

    def status(self, doing: str) -> None:
        self._bar.update(self._task, description=doing, visible=True)

    def expect(self, total: int | None) -> None:
        (task,) = self._bar.tasks
        task.total, task.completed, task.finished_time = total or None, 0, None

    def advance(self, done: int) -> None:
        self._bar.advance(self._task, done)

    def _log(self) -> None:
        while not self._ended.wait(QUIET_SECONDS):
            (task,) = self._bar.tasks
            if task.visible:
                print(f"... {task.description}" + (f" ({task.percentage:.0f}%)" if task.total else ""), file=sys.stderr)
