import json
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import archc
import archc.blocks as b
from archc import ArchcError, grammar
from archc.options import Options
from archc.runtime.state.memory import HostMemory
from tests import zoo
from tests.building import EXAMPLES, FLAGSHIPS, tiny
from tests.runtime.state_walk import Walk

CACHES_ONLY = zoo.model((b.Gqa(**zoo.GQA), zoo.MLP))
WINDOWS = zoo.model((b.Gqa(**zoo.GQA, window=19), zoo.MLP), (b.Gqa(**zoo.GQA, window=6), zoo.MLP), (b.Gqa(**zoo.GQA),))
IN_CI = {("onnx", "deepseek_v4"), ("onnx", "qwen3_6"), ("torch", "nemotron3")}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A window and a recurrence."""
    return archc.load(tiny(tmp_path_factory.mktemp("tiny")), threads=1)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(
            target, name, marks=() if target == "onnxruntime" or (target, name) in IN_CI else pytest.mark.sweep
        )
        for target in ("onnxruntime", "onnx", "torch")
        for name in FLAGSHIPS
    ],
)
def test_any_mix_of_operations_equals_a_fresh_run(target, name, tmp_path):
    flags = {"target": target, "dtype": "float32", "max_context": 160, "verify": False}
    bundle = archc.build(EXAMPLES / f"{name}.arch", tmp_path / "bundle", **flags)
    Walk(archc.load(bundle, threads=1), tmp_path, seed=FLAGSHIPS.index(name)).run(
        120 if target == "onnxruntime" else 39
    )


@pytest.mark.parametrize("spec", [CACHES_ONLY, WINDOWS], ids=["caches", "windows"])
def test_rewinds_that_need_no_replay_equal_a_fresh_run(spec, tmp_path):
    Walk(zoo.eager(spec), tmp_path, seed=0).run(80)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_mixer_keeps_to_the_rules_of_its_kind_of_state(name, tmp_path):
    Walk(zoo.eager(zoo.ZOO[name]), tmp_path, seed=2).run(13)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "state_space" else pytest.mark.sweep) for name in zoo.ZOO]
)
def test_every_mixer_replays_its_journal(name, tmp_path):
    (source := tmp_path / "zoo.arch").write_text(grammar.render(zoo.ZOO[name]))
    bundle = archc.build(source, tmp_path / "out", size="full", dtype="float32", max_context=160, verify=False)
    Walk(archc.load(bundle, threads=2), tmp_path, seed=3).run(60)


def test_each_stage_has_a_journal_and_a_rewindable_call_is_never_cut(tmp_path):
    flags = {"dtype": "float32", "max_context": 160, "stages": 2, "verify": False}
    model = archc.load(archc.build(EXAMPLES / "qwen3_6.arch", tmp_path / "out", **flags), threads=1)
    model.chunk = 3
    assert len(model.new_state().memory.journals) == 2
    Walk(model, tmp_path, seed=4).run(60)


@pytest.fixture(scope="module")
def journaled(tmp_path_factory):
    return archc.load(tiny(tmp_path_factory.mktemp("tiny"), target="onnxruntime", cache_dtype="bfloat16"), threads=1)


def test_with_a_journal_no_token_is_computed_twice_and_no_state_is_copied(journaled, monkeypatch):
    state, shapes = journaled.new_state(), counting(journaled, monkeypatch)
    monkeypatch.setattr(state.memory, "copy_from", None)
    monkeypatch.setattr(state.memory, "empty", None)
    for wrong in (1, 3, 0, 4, 2):
        journaled([[1, 2, 3, 4]], state, rewindable=True)
        state.rewind([wrong])
        state.snapshot(0)
    assert [ids for ids, _ in shapes] == [(1, 4)] * 5


@pytest.mark.parametrize("kept", [0, 1, 9, 16])
def test_a_journal_leaves_the_very_bits_that_the_kept_tokens_would(journaled, kept, tmp_path):
    """The plain call has a second row of the same length, so that both calls round alike."""
    tokens, plain, rewound = list(range(20, 36)), journaled.new_state(2), journaled.new_state(2)
    for state in (plain, rewound):
        journaled([[5, 6, 7]] * 2, state)
    journaled.step([tokens[:kept], tokens], plain)
    journaled([tokens, tokens], rewound, rewindable=True)
    rewound.rewind([16 - kept, 0])
    plain.save(tmp_path / "plain")
    rewound.save(tmp_path / "rewound")
    np.testing.assert_equal(load_file(tmp_path / "rewound"), load_file(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("replay", "tokens"), [([1], 1), ([0, 1, 1], 1), ([0, -1], 1), ([0, 17], 1), ([0, 2**31 - 1], 1), ([1, 0], 17)]
)
def test_the_kernels_refuse_to_leave_the_journal(journaled, replay, tokens):
    journaled([range(30)], state := journaled.new_state())
    (inputs,) = journaled.calls([np.arange(tokens)], state.past)
    with pytest.raises(ArchcError, match=r"inputs disagree|`lengths` must be"):
        journaled.runner.step(inputs | {"replay": np.array(replay, np.int32)}, state.memory)


def test_the_kernels_refuse_to_record_without_a_journal(journaled):
    (inputs,) = journaled.calls([np.arange(2)], np.zeros(1))
    with pytest.raises(ArchcError, match="inputs disagree"):
        journaled.runner.step(inputs | {"replay": np.array([1, 0], np.int32)}, HostMemory(journaled.signature.state, 1))


def test_stages_with_a_narrow_cache_equal_a_fresh_run(tmp_path):
    bundle = archc.build(
        EXAMPLES / "llama3.arch", tmp_path / "out", target="onnx", stages=2, cache_dtype="bfloat16", verify=False
    )
    model, path = archc.load(bundle, threads=1), tmp_path / "state"
    model([[1, 2, 3], [4]], state := model.new_state(2))
    state.save(path)
    (loaded := model.load_state(path)).copy_row(0, 1)
    assert_array_equal(model([[5]], loaded, rows=[1]), model([[5]], state, rows=[0]))


def counting(model, monkeypatch):
    """The shapes of `input_ids` and `wanted` in each call of the graph from now on."""
    shapes, step = [], model.runner.step

    def counted(inputs, memory):
        shapes.append((inputs["input_ids"].shape, inputs["wanted"].shape))
        return step(inputs, memory)

    monkeypatch.setattr(model.runner, "step", counted)
    return shapes


@pytest.mark.parametrize("all_logits", [False, True])
def test_a_ragged_call_computes_little_more_than_its_own_tokens(all_logits, tmp_path, monkeypatch):
    model = archc.load(tiny(tmp_path, max_context=4096, set=["context=4096"]), threads=1)
    shapes, rows = counting(model, monkeypatch), [[7]] * 20 + [[3] * 3000] + [[9]] * 27
    got = model(rows, model.new_state(64), rows=range(10, 58), all_logits=all_logits)
    assert sum(np.prod(ids) for ids, _ in shapes) == 3047
    assert sum(np.prod(wanted) for _, wanted in shapes) == (3047 if all_logits else 53)
    for row in (0, 20, 47):
        assert_allclose(got[row], model([rows[row]], all_logits=all_logits)[0], atol=1e-4)


def test_short_rows_do_not_attend_as_far_as_a_long_one_where_the_graph_pads_that(monkeypatch):
    model = zoo.eager(CACHES_ONLY, options=Options(max_context=8192))
    model.runner.pads_past, state = True, model.new_state(4)
    for row, past in enumerate((5, 5000, 700, 7000)):
        state.assume(row, past)
    shapes = counting(model, monkeypatch)
    model([[1]] * 4, state)
    assert [ids for ids, _ in shapes] == [(2, 1), (2, 1)] and state.past.tolist() == [6, 5001, 701, 7001]


def test_empty_rows_add_nothing_to_a_state_that_is_copied_and_saved(model, tmp_path):
    model([[5, 6]], state := model.new_state(2**15), rows=[7])
    tracemalloc.start()
    copy = state.copy()
    state.save(tmp_path / "state")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**19
    assert_array_equal(model([[8]], copy, rows=[7]), model([[8]], state, rows=[7]))


def test_last_gives_each_rows_final_logits_across_chunks():
    model, rows = zoo.eager(CACHES_ONLY), [list(range(23)), [4, 5], [6, 7, 8], []]
    expected, model.chunk = model(rows, all_logits=True), 5
    for got, whole, count in zip(model(rows, last=[9, 4, 0, 1]), expected, (9, 2, 0, 0), strict=True):
        assert_allclose(got, whole[len(whole) - count :], atol=1e-5)


def test_without_a_journal_a_partial_rewind_adds_no_call_until_much_is_pending(model, monkeypatch):
    state, shapes = model.new_state(), counting(model, monkeypatch)
    for _ in range(10):
        model([[1, 2, 3, 4]], state, rewindable=True)
        state.rewind([1])
    assert [ids[1] for ids, _ in shapes] == [4, 7, 10, 13, 16, 19, 18, 4, 7, 10, 13]


def test_a_model_of_caches_is_cut_to_any_length_and_another_refuses(model):
    plain = zoo.eager(CACHES_ONLY)
    plain([[1, 2, 3, 4, 5], [9]], state := plain.new_state(2))
    state.copy_row(0, 1, length=2)
    state.truncate(0, 4)
    assert state.can_truncate and state.nbytes(0) == 2 * state.nbytes(1) > 0
    assert_allclose(plain([[7], [8]], state), plain([[1, 2, 3, 4, 7], [1, 2, 8]]), atol=1e-5)

    model([[1, 2, 3]], state := model.new_state())
    with pytest.raises(ArchcError, match="take a `snapshot`"):
        state.truncate(0, 2)


def assign(state):
    state.past = np.array([1, 1])


def assign_one(state):
    state.past[0] = 1


def subtract(state):
    state.past -= 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (assign, "cannot be assigned"),
        (assign_one, "cannot be assigned"),
        (subtract, "cannot be assigned"),
        (lambda state: state.reset(True), "`row` must be a whole number"),
        (lambda state: state.reset(1.0), "`row` must be a whole number"),
        (lambda state: state.reset(-1), "no row -1"),
        (lambda state: state.copy_row(0, 2), "no row 2"),
        (lambda state: state.rewind([1]), "got 1 rows for a state of 2"),
        (lambda state: state.rewind([1, 1]), "row 1 cannot be rewound"),
        (lambda state: state.rewind([3, 0]), "holds 2 tokens of its last call"),
        (lambda state: state.rewind([-1, 0]), "at least 0"),
        (lambda state: state.restore(0, "snapshot"), "snapshot is not this model's"),
        (lambda state: state.save(None), "must be a path"),
        (lambda state: state.save("/no/such/folder/state"), "cannot save the state"),
        (lambda state: state.save("."), "is not a file"),
        (lambda state: state.model.new_state("2"), "`batch` must be a whole number"),
        (lambda state: state.model.new_state(0), "`batch` must be a whole number from 1"),
        (lambda state: state.model([[1] * 17, [1]], state, rewindable=True), "at most 16 tokens"),
        (lambda state: state.model([[1], [2]], state, rows=[1, 1]), "names a row twice"),
        (lambda state: state.model([[1]], state, rows=[0, 1]), "`rows` names 2"),
        (lambda state: state.model([[1]], state, rows=[True]), "`rows` must be a whole number"),
        (lambda state: state.model([[1]], rewindable=True), "need a state"),
        (lambda state: state.model([[1], [2]], state, all_logits="no"), "True or False"),
        (lambda state: state.model([[1], [2]], state, last=[1, 1, 1]), "3 numbers for 2 rows"),
        (lambda state: state.model([[1], [2]], "state"), "not this model's"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(model, misuse, message):
    model([[1, 2, 3], [4]], state := model.new_state(2))
    model([[5, 6]], state, rows=[0], rewindable=True)
    with pytest.raises(ArchcError, match=message):
        misuse(state)
    state.rewind([1, 0])
    assert_allclose(model([[7], [8]], state), model([[1, 2, 3, 5, 7], [4, 8]]), atol=1e-5)


@pytest.mark.parametrize(
    "given", [{"path": None}, {"path": 3}, {"threads": "2"}, {"threads": True}, {"threads": 2**40}, {"device": 0}]
)
def test_load_names_an_argument_of_the_wrong_type(model, given):
    with pytest.raises(ArchcError, match=f"{next(iter(given))}`? must be"):
        archc.load(**{"path": model.bundle.path} | given)


def test_past_is_an_array_whose_results_can_be_changed(model):
    model([[1, 2], [3]], state := model.new_state(2))
    more, same = state.past + 1, state.past.copy()
    more[0], same[0] = 9, 8
    same += 1
    assert (more.tolist(), same.tolist(), state.past.max(), json.dumps(state.past.tolist())) == (
        [9, 2],
        [9, 2],
        2,
        "[2, 1]",
    )


def test_a_failed_call_spoils_only_its_own_rows(model, monkeypatch):
    model([[1], [2]], state := model.new_state(2))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model.runner, "step", lambda *_: 1 / 0)
        model([[3]], state, rows=[1])
    for use in (lambda: state.snapshot(1), lambda: state.copy_row(1, 0), lambda: state.save("unwritten")):
        with pytest.raises(ArchcError, match=r"rows \[1\] may be half advanced"):
            use()
    state.copy_row(0, 1)
    assert_allclose(model([[4], [5]], state), model([[1, 4], [1, 5]]), atol=1e-5)


@pytest.fixture
def saved(model, tmp_path):
    model([[1, 2, 3], []], state := model.new_state(2))
    state.save(tmp_path / "state.safetensors")
    return tmp_path / "state.safetensors"


def test_a_saved_state_has_only_the_tokens_held_and_loads_in_an_equal_bundle(model, saved, tmp_path):
    assert load_file(saved)["0.layers.0.mixer.keys"].shape == (1, 3, 32)
    again = archc.load(tiny(tmp_path), threads=1)
    assert_allclose(again([[4], [5]], again.load_state(saved)), model([[1, 2, 3, 4], [5]]), atol=1e-5)


@pytest.mark.parametrize("flags", [{"seed": 1}, {"max_context": 128}, {"target": "torch"}])
def test_another_bundle_refuses_a_saved_state(flags, saved, tmp_path):
    with pytest.raises(ArchcError, match="saved with another bundle"):
        archc.load(tiny(tmp_path, **flags)).load_state(saved)


def rewrite(path, tensors=(), **metadata):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    save_file(load_file(path) | dict(tensors), path, metadata)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is damaged"),
        (lambda path: rewrite(path, {"0.tokens": np.array([1, 2, 4], np.int32)}), "checksum is wrong"),
        (lambda path: save_file({"weight": np.ones(3)}, path), "is not a saved state"),
        (lambda path: rewrite(path, archc_state_format="2"), "state format 2.*newer archc"),
        (lambda path: rewrite(path, {"past": np.array([999], np.int32)}), "out of range"),
        (lambda path: rewrite(path, {"past": np.array([3, 3], np.int32)}), "is damaged"),
        (lambda path: rewrite(path, {"0.layers.0.mixer.keys": np.ones((1, 4, 32), np.float32)}), "wrong shape"),
    ],
)
def test_a_damaged_file_is_refused(model, saved, damage, message):
    damage(saved)
    with pytest.raises(ArchcError, match=message):
        model.load_state(saved)
