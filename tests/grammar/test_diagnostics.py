import re
from pathlib import Path
from random import Random

import pytest

from archc.grammar import SourceError, parse, read, render
from archc.grammar.diagnostics import MOST_DIAGNOSTICS
from archc.grammar.limits import LARGEST_FILE
from archc.ir.builder import Recorder
from archc.options import Options
from tests.stacks import problems

EXAMPLES = Path(__file__).parents[2] / "examples"
GOOD = """\
model tiny {
  vocab = 100
  width = 32
  context = 1K
  mixer local = gqa(heads = 8, kv_heads = 2, head_dim = 64, window = 16)
  ffn dense = mlp(width = 64)
  stack 4 {
    mixer = local
    ffn = dense
  }
}
"""


def error(text, *overrides):
    with pytest.raises(SourceError) as caught:
        parse(text, "tiny.arch", overrides)
    return caught.value


def summary(error):
    return [(it.code.value, it.span.line, it.span.text) for it in error.diagnostics]


def test_the_text_of_a_diagnostic():
    assert str(error(GOOD.replace("window", "windw"))) == (
        "error[A012]: `gqa` has no option `windw`\n"
        " --> tiny.arch:5:61\n"
        "  |\n"
        "5 |   mixer local = gqa(heads = 8, kv_heads = 2, head_dim = 64, windw = 16)\n"
        "  |                                                             ^^^^^\n"
        "  = help: did you mean `window`?"
    )


def test_carets_line_up_after_tabs_and_wide_characters():
    *_, line, carets = str(error(GOOD.replace("  ffn dense =", "\tffn 模 = mlp(width = 0); ffn dense ="))).splitlines()
    assert carets.index("^") == line.index("0") + 1


def test_source_text_cannot_drive_or_flood_the_terminal():
    text = str(error(GOOD.replace("100", "\x1b[2J" + "x" * 5000)))
    assert "\x1b" not in text
    assert "\\x1b" in text
    assert len(text) < 1000


@pytest.mark.parametrize(
    ("old", "new", "code", "marked", "says"),
    [
        ("= 8,", "= 8", "A002", "kv_heads", "put a comma before it"),
        ("16)", "16", "A002", "", "a bracket is still open"),
        ("width = 32", "width: 32", "A002", ":", "`name = value`"),
        ("width = 32", "width = 32 @", "A002", "@", "unexpected character"),
        ("= dense", '= "dense"', "A002", '"dense"', "is quoted"),
        ("stack 4 {", "stack 4 4 {", "A002", "4", "expected `{` or the end of the line"),
        ("  }\n}", "  }", "A002", "", "add the missing `}`"),
        ("  }\n}", "  }\n}}", "A002", "}", "an extra `}`"),
        ("model tiny", "modle tiny", "A002", "modle", "`model NAME { ... }`"),
        ("stack 4", "stack 1025", "A003", "1025", "at most 1,024 layers"),
        ("= local\n", "= [[local * 1000] * 1000] * 1000\n", "A003", "local * 1000] * 1000", "at most 1,024 layers"),
        ("= local\n", "= " + "[" * 5000 + "\n", "A003", "[", "nest more than 16 deep"),
        ("1K", "1K; residual = hyper(rounds = 1M)", "A003", "1M", "at most 100"),
        ("1K", "1K; residual = hyper(streams = 4K)", "A003", "4K", "at most 16"),
        ("head_dim = 64", "head_dim = 1M", "A003", "1M", "at most 16,384"),
        ("1K", "1K; norm_eps = 1e-99", "A015", "1e-99", "at least 1e-30"),
        ("  stack 4", "residual = attention_residuals(block = 1); stack 999", "A003", "attention_residuals", "128"),
        ("1K", "1K; rope a = b; rope b = a(theta = 2)", "A004", "a", "derives from itself"),
        ("1K", "1K; width = 3", "A005", "width", "the first is on line 3"),
        ("window = 16", "heads = 8", "A005", "heads", "given twice"),
        ("mixer local", "mixr local", "A010", "mixr", "did you mean `mixer`?"),
        ("= local\n", "= locl\n", "A011", "locl", "did you mean `local`?"),
        ("gqa", "gaq", "A011", "gaq", "did you mean `gqa`?"),
        ("width = 32", "widht = 32", "A012", "widht", "did you mean `width`?"),
        ("kv_heads", "kv-heads", "A012", "kv-heads", "did you mean `kv_heads`?"),
        ("ffn = dense", "fnn = dense", "A012", "fnn", "did you mean `ffn`?"),
        ("window = 16", "rope.theta = 16", "A012", "theta", "holds no block"),
        (" kv_heads = 2,", "", "A013", "local", "`gqa` needs `kv_heads`"),
        ("vocab = 100", "", "A013", "tiny", "needs `vocab`"),
        ("100", "100,000", "A014", "100,000", "group digits with `_`"),
        ("100", "1.5", "A014", "1.5", "a whole number"),
        ("100", "none", "A014", "none", "a whole number"),
        ("window = 16", "qk_norm = 1", "A014", "1", "`true` or `false`"),
        ("window = 16", "gate = sigmod", "A014", "sigmod", "did you mean `sigmoid`?"),
        ("window = 16", "rope = yarn", "A014", "yarn", "choose from full, partial, proportional"),
        ("= local\n", "= dense\n", "A014", "dense", "category `ffn`"),
        ("= local\n", "= local + dense\n", "A014", "local + dense", "belongs in `layers`"),
        ("kv_heads = 2", "kv_heads = 3", "A015", "3", "must divide `heads` (8)"),
        ("100", "-1", "A015", "-1", "must be positive"),
        ("100", "1e20", "A015", "1e20", "at most 16,777,216"),
        ("stack 4", "stack 0", "A015", "0", "must be positive"),
        ("window = 16", "index = reuse", "A015", "mixer", "no earlier layer has a `dsa`"),
        ("1K", "1K; rope none = full", "A016", "none", "cannot be named"),
        ("= local\n", "= local * 5\n", "A020", "local * 5", "gives 5 layers, but the stack has 4"),
        ("= local\n", "= local * 2, local\n", "A020", "local * 2, local", "`[a, b]` repeats a pattern"),
        ("= local\n", "= local : local = 3\n", "A020", "local : local = 3", "2 terms and 1 count"),
        ("ffn = dense", "layers = dense", "A020", "mixer", "both `mixer` and `layers`"),
    ],
    ids=lambda value: value[:24],
)
def test_one_fault_gives_one_diagnostic(old, new, code, marked, says):
    found = error(GOOD.replace(old, new, 1))
    assert [(code, text) for code, _, text in summary(found)] == [(code, marked)]
    assert says in str(found)


def test_every_fault_is_reported_at_once_and_none_twice():
    text = """\
model tiny {
  vocab = 12x
  width 32
  context = 1K
  rope broken = full(theta = 1e4
  mixer local = gqa(heads = 8, kv_heads = 0, head_dim = 64, windw = 16, rope = broken)
  mixer derived = local(chunk = true)
  ffn dense = mlp(width = 64, activation = mish)
  stack 4 {
    mixer = local : : derived
    ffn = dense * 1, then sparse
  }
}"""
    assert summary(error(text)) == [
        ("A014", 2, "12x"),
        ("A002", 3, "32"),
        ("A002", 5, ""),
        ("A015", 6, "0"),
        ("A012", 6, "windw"),
        ("A014", 7, "true"),
        ("A011", 8, "mish"),
        ("A002", 10, ":"),
        ("A011", 11, "sparse"),
    ]


def test_a_bad_override_is_shown_as_typed():
    text = str(error(GOOD, "local.kv_heads=3"))
    assert "1 | local.kv_heads=3" in text
    assert "in `local`, at tiny.arch:5" in text
    assert "did you mean `local`?" in str(error(GOOD, "locl.heads=2"))


def test_a_flood_of_faults_is_cut_short():
    found = error(GOOD.replace("  stack", "@\n" * 5000 + "stack"))
    assert len(found.diagnostics) == MOST_DIAGNOSTICS
    assert str(found).endswith(f"stopped after {MOST_DIAGNOSTICS} errors")


def test_a_fault_is_not_found_again_in_each_derived_block():
    derived = "".join(f"mixer m{n} = local(heads = 4)\n" for n in range(MOST_DIAGNOSTICS))
    found = error(GOOD.replace(" kv_heads = 2,", "").replace("  stack", f"{derived}stack"))
    assert summary(found) == [("A013", 5, "local")]


def test_a_long_chain_of_blocks_is_refused():
    chain = "".join(f"rope r{n + 1} = r{n}\n" for n in range(20))
    assert "derive more than 16 deep" in str(error(GOOD.replace("  stack", f"rope r0 = full\n{chain}stack")))


def test_files_past_a_limit_or_in_a_cycle_are_refused(tmp_path):
    files = {f"f{n}": f'model m from "f{n + 1}.arch" {{}}' for n in range(20)}
    files |= {"a": 'model a from "b.arch" {}', "b": 'model b from "./a.arch" {}', "large": GOOD + " " * LARGEST_FILE}
    for name, text in files.items():
        (tmp_path / f"{name}.arch").write_text(text)
    refusals = {
        "a": r"A004.*a\.arch derives from itself",
        "f0": "A003.*more than 16 deep",
        "f19": r"A001.*there is no \.arch file",
        "large": "A003.*larger than 256 KiB",
        "absent": "A001.*no such file",
    }
    for name, says in refusals.items():
        with pytest.raises(SourceError, match=says):
            read(tmp_path / f"{name}.arch")


def mutated(random, texts):
    """An example with a few tokens dropped, repeated, or replaced by those of another."""
    tokens = re.findall(r"[\w.-]+|\s+|.", re.sub("#.*", "", random.choice(texts)))
    spare = re.findall(r"[\w.-]+|\S", random.choice(texts)) + list('{}()[]=,;:*+"\n\0é') * 5
    spare += ["0", "-1", "1e999", "1e-320", "16M", "none", "then", "stack", "layers", "depth", "a.b.c", "x."] * 5
    for _ in range(random.choice((1, 1, 2, 6))):
        at = random.randrange(len(tokens))
        tokens[at : at + random.choice((0, 1, 1, 1, 5))] = random.choices(spare, k=random.choice((0, 1, 1, 2)))
    return "".join(tokens)


def test_fuzzed_text_gives_a_sound_model_or_diagnostics():
    random, texts = Random(0), [path.read_text() for path in sorted(EXAMPLES.glob("*.arch"))]
    accepted = 0
    for _ in range(600):
        text = mutated(random, texts)
        at = random.randrange(len(text))
        overrides = [text[at : at + 30]] * (random.random() < 0.2)
        try:
            model = parse(text, overrides=overrides)
        except SourceError as refusal:
            assert str(refusal).startswith("error[A0")
        else:
            accepted += 1
            assert problems(model) == []
            assert parse(render(model)) == model
            model.miniature().lower(Recorder(), Options())
    assert 10 < accepted < 300
