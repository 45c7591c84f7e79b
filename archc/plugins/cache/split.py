"""Caches and rings split among ranks by heads or by channels. See `archc.ir.split`."""

from archc.ir.split import Plan, Split, rule


def _written(wanted: Split | None, state: str) -> Plan | None:
    if not wanted or wanted.axis == -2:
        return None
    return Plan(wanted, {state: wanted, "new": wanted.on(-2 if wanted.axis == -3 else -1)})


@rule("cache", "new", "past", "lengths", "rate")
def append(wanted: Split | None) -> Plan | None:
    return _written(wanted, "cache")


@rule("ring", "new", "past", "lengths", "after")
def write_ring(wanted: Split | None) -> Plan | None:
    return _written(wanted, "ring")
