"""Train a small hybrid on text, build it, and sample from the bundle: python examples/training/train.py

The default text is the start of Lewis Carroll's Alice's Adventures in Wonderland (1865, public domain). It is only
22 kB, so the model learns spelling and little else.
"""

from argparse import ArgumentParser
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from torch.nn.functional import cross_entropy

import archc

HERE = Path(__file__).parent
BATCH, LENGTH = 8, 128


def byte_tokenizer() -> Tokenizer:
    """One token for each of the 256 bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def loss_on(module: torch.nn.Module, rows: Tensor) -> Tensor:
    return cross_entropy(module(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def train(module: torch.nn.Module, ids: Tensor, steps: int) -> None:
    """Fit random windows of the text's first nine tenths, and report the loss on the rest."""
    cut = len(ids) * 9 // 10
    windows, held_out = ids[:cut].unfold(0, LENGTH + 1, 1), ids[cut:].unfold(0, LENGTH + 1, LENGTH)[: 2 * BATCH]
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=6e-3, total_steps=steps, pct_start=0.15)
    for step in range(1, steps + 1):
        loss = loss_on(module, windows[torch.randint(len(windows), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 25 == 0 or step == steps:
            with torch.no_grad():
                print(f"step {step}: loss {loss:.2f}, held out {loss_on(module, held_out):.2f} nats a byte")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=Path, default=HERE / "hybrid.arch", help="a model with a vocabulary of 256")
    parser.add_argument("--text", type=Path, default=HERE.parents[1] / "benchmarks/alice.txt")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--output", type=Path, default=Path("build/trained"))
    parser.add_argument("--prompt", default="Alice was")
    given = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = byte_tokenizer()
    ids = torch.tensor(tokenizer.encode(given.text.read_text(encoding="utf-8-sig")).ids)
    if len(ids) < 10 * (LENGTH + 1) or given.steps < 1:
        parser.error(f"training needs at least one step and {10 * (LENGTH + 1):,} bytes of text")
    module = archc.module(given.arch, size="full").requires_grad_(True)
    train(module, ids, given.steps)

    # A folder with the weights and a tokenizer is a checkpoint. The build verifies the bundle against it.
    weights = given.output / "weights"
    weights.mkdir(parents=True, exist_ok=True)
    save_file(module.state_dict(), weights / "model.safetensors")
    tokenizer.save(str(weights / "tokenizer.json"))
    bundle = archc.build(given.arch, given.output / "bundle", weights=weights, size="full")
    print(f"built and verified {bundle}")
    sample = archc.load(bundle).generate(given.prompt, raw=True, max_tokens=300, temperature=0.7, seed=0)
    print(given.prompt + "".join(sample))


if __name__ == "__main__":
    main()
