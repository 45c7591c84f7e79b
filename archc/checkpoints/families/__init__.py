"""The importers, a module for each maker or line of models. Each lists its `FAMILIES`, and is found here."""

from importlib import import_module
from pkgutil import iter_modules

from archc.checkpoints.families.family import Family

_MODULES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
_ALL: list[Family] = [family for module in _MODULES for family in getattr(module, "FAMILIES", ())]

FAMILIES = {name: family for family in _ALL for name in family.model_types}
WRAPPERS = {name: family for family in _ALL for name in family.wrappers}
