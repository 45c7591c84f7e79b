"""Throughput with many clients, and the wait for the first token late in a conversation. Prompts are random ids."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.serving.servers import Server

TURNS, TURN_ANSWER = 10, 16


def random_ids(vocab: int, count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(300, vocab, count).tolist()  # the special tokens are below


def warm_up(server: Server, vocab: int) -> None:
    server.complete(random_ids(vocab, 32, seed=10**6), 4)


def throughput(server: Server, vocab: int, clients: int, prompt: int, answer: int) -> float:
    """Tokens of the answers a second, from when the clients all ask to when the last is done."""
    prompts = [random_ids(vocab, prompt, seed) for seed in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        list(pool.map(lambda ids: server.complete(ids, answer), prompts))
        return clients * answer / (time.perf_counter() - start)


def conversation(server: Server, vocab: int, length: int) -> list[float]:
    """Seconds to each turn's first token. A prompt is exactly the one before, its answer, and a new message."""
    history, waits = [], []
    for turn in range(TURNS):
        history += random_ids(vocab, length // TURNS - TURN_ANSWER, seed=1000 + turn)
        answer, wait = server.complete(history, TURN_ANSWER)
        history += answer
        waits.append(wait)
    return waits
