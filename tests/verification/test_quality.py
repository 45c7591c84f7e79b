import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import archc
from tests.building import cli
from tests.oracle import reference_logits, tiny, write_checkpoint

TEXT = "It was the best of times,\nit was the worst of times.\n" * 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A checkpoint with a token for each byte and one that begins a text, and its int4 bundle."""
    folder = tmp_path_factory.mktemp("model")
    oracle = write_checkpoint(folder, tiny("llama3", vocab_size=260, num_hidden_layers=2))
    vocab = {it: id for id, it in enumerate(["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text(TEXT)
    bundle = archc.build(folder, folder / "bundle", target="onnx", quantize="int4", max_context=256, verify=False)
    return folder, oracle, np.array(tokenizer.encode(TEXT).ids), bundle


def test_perplexity_kl_and_agreement_are_those_of_the_two_models_logits(model, capsys):
    folder, oracle, ids, bundle = model
    ours = torch.from_numpy(archc.load(bundle)([ids], all_logits=True)[0]).log_softmax(-1)
    theirs = torch.from_numpy(reference_logits(oracle, [ids])[0]).log_softmax(-1)
    status, out, _ = cli(capsys, "verify", bundle, "--case", "split", "--text", folder / "text.txt", "--json")
    measured = json.loads(out)["divergence"]
    assert (status, measured["positions"]) == (0, len(ids))
    assert measured["kl"] == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=1e-3)
    assert measured["same_top_token"] == pytest.approx(float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()))
    for key, logits in (("perplexity", ours), ("model_perplexity", theirs)):
        assert measured[key] == pytest.approx(float((-logits[range(len(ids) - 1), ids[1:]].mean()).exp()), rel=1e-4)


def test_max_kl_decides_the_exit_status(model, tmp_path, capsys):
    flags = "verify", model[3], "--case", "split", "--text", model[0] / "text.txt", "--junit", tmp_path / "out.xml"
    kl = archc.verify(model[3], cases="split", text=model[0] / "text.txt").divergence.kl
    assert cli(capsys, *flags, "--max-kl", kl * 1.01)[0] == 0
    status, out, _ = cli(capsys, *flags, "--max-kl", kl * 0.99)
    assert (status, "the KL divergence from the model is" in out) == (1, True)
    assert 'failures="1"' in (tmp_path / "out.xml").read_text()


def test_a_quantised_build_reads_the_sample(model, tmp_path, capsys):
    status, out, _ = cli(capsys, "build", model[0], "-o", tmp_path / "out", "--target", "onnx", "--quantize", "int8")
    assert status == 0
    assert "quality: perplexity" in out and "tokens of Pride and Prejudice" in out


def test_a_text_longer_than_a_row_is_read_in_pieces_that_each_begin_as_a_text_does(model):
    folder, oracle, ids, bundle = model
    measured = archc.verify(bundle, cases="split", text=folder / "text.txt", tokens=54).divergence
    piece = ids[:54]  # the text is three times the same 53 bytes
    expected = torch.from_numpy(reference_logits(oracle, [piece])[0]).log_softmax(-1)[range(53), piece[1:]]
    assert (measured.positions, measured.model_perplexity) == (
        162,
        pytest.approx(float((-expected.mean()).exp()), rel=1e-4),
    )


def test_a_text_saved_on_windows_is_the_same_text(model, tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, windows = (archc.verify(model[3], cases="split", text=it / "text.txt") for it in (model[0], tmp_path))
    assert windows.divergence.perplexity == clean.divergence.perplexity


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"", "fewer than two tokens"), (TEXT.encode("utf-16"), "is not UTF-8 text")],
)
def test_a_text_that_cannot_be_read_is_named(model, content, message, tmp_path):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(archc.ArchcError, match=message):
        archc.verify(model[3], text=tmp_path / "text.txt")
