"""The keys that an importer reads, found by watching it, and other values for each."""

import json
from collections import defaultdict
from unittest.mock import patch

from archc.checkpoints.config.importer import BOOKKEEPING, GENERATION, RUNNING, TRAINING, import_config
from archc.checkpoints.config.keys import Keys

GENERAL = {*(BOOKKEEPING + TRAINING + RUNNING + GENERATION).split(), "dtype", "torch_dtype", "quantization_config"}
FALSY = [None, 0, []]
ANY_TYPE = [True, False, 3, 0.5]  # for a key whose type nothing shows


def changes(path, general):
    """Yields (dotted key, new value, changed config) for each key that is read, whether or not the config has it.

    The key's other spellings are removed.     `general` includes the keys that every family treats alike.
    """
    text = path.read_text()
    found, spellings = _watch(path)
    for key, values in found.items():
        *sections, leaf = key.split(".")
        if leaf == "model_type" or (leaf in GENERAL and not general):
            continue
        for value in map(json.loads, dict.fromkeys(map(json.dumps, values))):
            owner = config = json.loads(text)
            for section in sections:
                if not isinstance(owner.get(section), dict):
                    owner[section] = {}
                owner = owner[section]
            for other in spellings.get(key, ()):
                owner.pop(other, None)
            owner[leaf] = value
            yield key, value, config


def _watch(path):
    found, spellings = defaultdict(list), {}

    def lookup(c, *keys, default=None):
        keys = c.spellings(*keys)
        value = c.values.get(next((key for key in keys if key in c), None), c.defaults.get(keys[0], default))
        for key in keys:
            found[c.prefix + key] += [*FALSY, *_others(value)]
            if len(keys) > 1:
                spellings[c.prefix + key] = keys

    def choice(c, keys, meanings, default=None):
        for key in [keys] if isinstance(keys, str) else keys:
            found[c.prefix + key] += meanings

    def pattern(c, key, meanings):
        kinds, depth = list(meanings), len(c.values.get(key) or ()) or c.depth
        lists = [[kinds[(layer + shift) % len(kinds)] for layer in range(depth)] for shift in (0, 1)]
        found[c.prefix + key] += [*lists, *(["".join(lists[0])] if isinstance(c.values.get(key), str) else [])]

    def indices(c, key):
        found[c.prefix + key] += [[1]]

    def each_layer(c, key, whole=True):
        found[c.prefix + key] += [[layer % 2 * 4 for layer in range(c.depth)], [4] * c.depth]

    def expect(c, key, *supported):
        found[c.prefix + key] += supported

    def ignore(c, *patterns):
        for key in patterns:
            if "*" not in key:
                found[c.prefix + key] += _others(c.values[key]) if key in c else [3]

    def watched(spy):
        real = getattr(Keys, spy.__name__)
        return lambda *given, **named: (spy(*given, **named), real(*given, **named))[1]

    with patch.multiple(
        Keys, **{spy.__name__: watched(spy) for spy in (lookup, choice, pattern, indices, each_layer, expect, ignore)}
    ):
        import_config(path)
    return found, spellings


def _others(value):
    match value:
        case None | 0 if not isinstance(value, bool):
            return ANY_TYPE
        case bool():
            return [not value]
        case int():
            return [2 * value]
        case float():
            return [0.05] if value < 1e-3 else [value / 2]  # an epsilon must be large to show
        case list():
            return [value[::-1]]
    return []
