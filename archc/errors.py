"""Every error that archc raises on purpose, with the command line's exit status for each."""


class ArchcError(Exception):
    """Bad input or usage. The message names the cause."""

    exit_status = 2


class MismatchError(ArchcError):
    """A bundle's outputs differ from the reference's."""

    exit_status = 1


class UnavailableError(ArchcError):
    """This machine cannot do it: no GPU, a missing package or tool, a missing file to compare with."""

    exit_status = 3


class LostRankError(UnavailableError):
    """A rank of the torchrun job has died, gone silent or failed. Every rank has already printed the message."""


def describe(error: OSError) -> str:
    """What the system refused, without its error number."""
    reason = (error.strerror or str(error)).lower()
    return f"{reason}: {error.filename}" if error.filename else reason
