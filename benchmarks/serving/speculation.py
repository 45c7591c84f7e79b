"""Decoding with and without speculation, and what the steps that check guesses cost."""

import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import archc
from archc.runtime.generation.step_costs import StepCosts
from archc.runtime.state.rows import State
from benchmarks.state import seconds

CODE = '''def merge_intervals(intervals):
    """Merge the overlapping intervals, and return them in order."""
    if not intervals:
        return []
    ordered = sorted(intervals, key=lambda pair: pair[0])
    merged = [list(ordered[0])]
    for start, end in ordered[1:]:
        last = merged[-1]
        if start <= last[1]:
            last[1] = max(last[1], end)
        else:
            merged.append([start, end])
    return [tuple(pair) for pair in merged]
'''
EDIT = "Rewrite this function with type hints, and rename it to `join_ranges`."
PROMPTS = {
    "copy and edit": f"```python\n{CODE}```\n{EDIT}",
    "free prose": "Write a short story about a lighthouse keeper who finds a letter in a bottle.",
}


def compare(bundle: Path, threads: int, tokens: int, rounds: int) -> None:
    model = archc.load(bundle, threads=threads)
    for task, prompt in PROMPTS.items():
        speeds: dict[bool, list[float]] = {False: [], True: []}
        answers = {}
        for speculate in (False, True) * rounds:
            session = model.new_session(speculate=speculate, memory=0)
            answer = model.generate_ids(model.tokenize(prompt), tokens, session=session)
            ids, start = [next(answer)], time.perf_counter()  # after the prefill
            ids += answer
            speeds[speculate].append((len(ids) - 1) / (time.perf_counter() - start))
            answers[speculate] = ids
        plain, fast = median(speeds[False]), median(speeds[True])
        print(
            f"{task}: {plain:.1f} tokens a second plain, {fast:.1f} with speculation, ratio {fast / plain:.2f}; "
            f"{answer.usage['speculated_tokens']} of {len(ids)} tokens guessed; "
            f"{'the same' if answers[False] == answers[True] else 'different'} tokens"
        )


def steps(bundle: Path, threads: int, rows: int, depth: int, rounds: int) -> None:
    """Print the cost of rewindable steps on random tokens, with their rewinds, beside the runtime's estimate."""
    model, random = archc.load(bundle, threads=threads), np.random.default_rng(0)
    start = model.new_state(rows)
    model(random.integers(model.vocab, size=(rows, depth)), start)

    def step(state: State, tokens: int, wrong: int) -> None:
        model.advance(random.integers(model.vocab, size=(rows, tokens)), state, last=tokens, rewindable=tokens > 1)
        if wrong:
            state.rewind([wrong] * rows)

    cases = [(1, 0), *((tokens, wrong) for tokens in (2, 4, 8) for wrong in (0, tokens // 2))]
    times = seconds(*(partial(step, start.copy(), *case) for case in cases), rounds=rounds)
    cost = {case: spent / times[0] for case, spent in zip(cases, times, strict=True)}
    estimates = StepCosts(model.reads, start.memory)
    print(f"a plain step takes {times[0] * 1e3:.2f} ms; in those:")
    for tokens, wrong in cases[2::2]:
        whole, rewound = cost[tokens, 0], cost[tokens, wrong]
        print(
            f"{tokens} tokens: {whole:.2f}; with {wrong} taken back: {rewound:.2f}, ratio {rewound / whole:.2f}; "
            f"estimated {estimates.step(tokens - 1, rows, depth):.2f}"
        )
