"""Decoding with and without speculation, on a task that copies and on one that does not."""

import time
from pathlib import Path
from statistics import median

import archc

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
