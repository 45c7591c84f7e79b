"""Building beside the output folder, and swapping the result in with one system call."""

import ctypes
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from archc.bundle.manifest import MANIFEST, SHARD, Bundle
from archc.errors import ArchcError, MismatchError, describe

AT_FDCWD, RENAME_EXCHANGE = -100, 2


class Draft:
    """The hidden folder in which the next bundle of `output` takes shape. It outlives an interrupted build."""

    def __init__(self, output: Path) -> None:
        self.shown, self.output = output, output.resolve()
        self.root = self.output.parent / f".{self.output.name}.partial"
        self.folder = self.root / "bundle"
        self._previous = self.root / "previous"
        self._key = self.root / "key"  # is there only while the weights in the draft may be resumed

    def _check_output(self) -> None:
        """Refuse an output that cannot be replaced without loss."""
        if not self.output.exists():
            return
        if not self.output.is_dir():
            raise ArchcError(f"{self.shown} is a file; -o takes a folder")
        if not (self.output / MANIFEST).exists() and any(self.output.iterdir()):
            raise ArchcError(f"{self.shown} is not empty and is not a bundle; give -o a new or empty folder")
        if self.output.is_mount() or Path.cwd().is_relative_to(self.output):
            raise ArchcError(f"{self.shown} is a mount point or holds the current folder; give -o a folder inside it")
        self._users_files()

    @contextmanager
    def claimed(self, key: str, say: Callable[[str], None]) -> Iterator[None]:
        """Be the only build of this output. The weights of an interrupted build with the same key are kept."""
        try:
            self._check_output()
            self.output.parent.mkdir(parents=True, exist_ok=True)
            with _locked(self.root.with_suffix(".lock"), lambda: say(f"waiting for another build of {self.shown}")):
                self._prepare(key)
                try:
                    yield
                except MismatchError:
                    self._key.unlink()
                    raise
                except ArchcError:
                    self._discard()
                    raise
                except (OSError, KeyboardInterrupt):
                    if self._key.exists():
                        say(f"the unfinished build is in {self.root}; run the same command to resume, or delete it")
                    raise
        except OSError as error:
            raise ArchcError(f"cannot build {self.shown}: {describe(error)}") from error

    def _prepare(self, key: str) -> None:
        if self._previous.exists() and not self.output.exists():
            self._previous.rename(self.output)
        if not (self._key.exists() and self._key.read_text() == key):
            self._discard()
        for path in list(self.folder.rglob("*")):
            if path.is_file() and not path.name.startswith(SHARD):
                path.unlink()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._key.write_text(key)

    def require_room(self, needed: int) -> None:
        free = shutil.disk_usage(self.root).free + sum(path.stat().st_size for path in self.folder.rglob(f"{SHARD}*"))
        if needed > free:
            raise ArchcError(
                f"not enough disk space: the weights need {needed / 1e9:,.2f} GB, "
                f"and {self.output.parent} has {free / 1e9:,.2f} GB free"
            )

    def publish(self) -> None:
        """Put the finished bundle in place. Files that a user added to the old one are linked into it first."""
        self._key.unlink()
        if not self.output.exists():
            self.folder.rename(self.output)
            return self._discard()
        self._check_output()
        for path in self._users_files():
            kept = self.folder / path.relative_to(self.output)
            if os.path.lexists(kept):
                raise ArchcError(f"the new bundle would overwrite {path}, which archc did not write; move it away")
            kept.parent.mkdir(parents=True, exist_ok=True)
            if _is_folder(path):
                kept.mkdir()
            else:
                os.link(path, kept, follow_symlinks=False)
        if not _exchange(self.folder, self.output):
            self.output.rename(self._previous)  # if the build dies here, the next one's `_prepare` undoes this
            self.folder.rename(self.output)
        self._discard()

    def _discard(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _users_files(self) -> list[Path]:
        """What archc did not write in the output, each folder before its contents."""
        try:
            ours = set(Bundle.read(self.output).contents()) if (self.output / MANIFEST).exists() else set()
        except ArchcError as error:
            raise ArchcError(
                f"cannot tell which files are archc's, so remove the folder or change -o: {error}"
            ) from None
        ours |= {parent for path in ours for parent in path.parents}
        return sorted(set(self.output.rglob("*")) - ours)


@contextmanager
def _locked(path: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """Hold a lock that ends with the process, and that leaves no file among the user's."""
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        waiting()
        lock.acquire()
    try:
        yield
    finally:
        path.unlink(missing_ok=True)  # while it is held; filelock starts over if it wins a file that was removed
        lock.release()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically, if the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0
