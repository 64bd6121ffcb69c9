import subprocess
import sys

import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from torch import nn
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp.tasks.vocabulary import WORDS

from_torch = si.HookedSudokuTransformer.from_torch
HIDDEN = si.hidden_singles(3, seed=5)


@pytest.mark.parametrize(("norm", "positions"), [a for a in ARCHITECTURES if a[1] != "rotary"])
@torch.no_grad()
def test_a_model_goes_out_and_comes_back(norm, positions):
    model = tiny_model(norm, positions, final_norm=norm == "pre")
    plain = model.to_torch()
    for tokens in (model.to_tokens(HIDDEN), model.to_tokens(HIDDEN.as_naked_singles())):
        labels = [model.position_ids(tokens)] if positions.startswith("srl") else []
        assert_close(plain(tokens, *labels), model(tokens), atol=1e-4, rtol=0)
    again = from_torch(plain, "digits-padded", positions=positions, device="cpu")
    assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert again.provenance.condition == si.CONDITIONS["digits-padded"]


def test_the_copy_runs_without_this_package(tmp_path):
    model = tiny_model(positions="alibi-whole")
    tokens = model.to_tokens(HIDDEN)
    torch.save((model.to_torch(), tokens, model(tokens).detach()), tmp_path / "plain.pt")
    code = (
        "import sys, torch; sys.modules.update(sudoku_interp=None, jaxtyping=None);"
        "plain, tokens, logits = torch.load('plain.pt', weights_only=False);"
        "assert isinstance(plain.encoder, torch.nn.TransformerEncoder);"
        "torch.testing.assert_close(plain(tokens), logits, atol=1e-4, rtol=0)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


class Elsewhere(nn.Module):
    """As someone else would write it: other word ids, no logits for cells, and length first."""

    def __init__(self, scale=1.0, activation="relu"):
        super().__init__()
        self.cells, self.words = nn.Embedding(7, 16), nn.Embedding(len(WORDS) + 1, 16)
        self.rows, self.columns = nn.Embedding(6, 8), nn.Embedding(6, 8)
        layer = nn.TransformerEncoderLayer(16, 2, 24, activation=activation)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.decoder, self.scale = nn.Linear(16, len(WORDS) + 1), scale

    def forward(self, tokens):
        cell, at = torch.arange(36), torch.arange(tokens.shape[1])
        places = torch.cat([self.rows(cell // 6), self.columns(cell % 6)], dim=1)
        angles = (at[36:, None] - 36) / 10_000 ** (torch.arange(0, 16, 2) / 16)
        waves = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
        words = self.scale * self.words(tokens[:, 36:] - 7) + waves
        x = torch.cat([self.cells(tokens[:, :36]) + places, words], dim=1)
        hidden = (at > at[:, None]) & (at >= 36)
        return self.decoder(self.encoder(x.transpose(0, 1), hidden).transpose(0, 1)[:, 36:])


THEIR_WORDS = ["<UNK>", *sorted(WORDS)]


@torch.no_grad()
def test_a_model_from_elsewhere_gives_its_own_logits_and_is_left_as_it_was():
    torch.manual_seed(0)
    theirs = Elsewhere()
    model = from_torch(theirs, "digits-unpadded", words=THEIR_WORDS, device="cpu")
    assert theirs.training
    text = [7 + THEIR_WORDS.index(word) for word in HIDDEN[0].text.split()]
    tokens = model.to_tokens(HIDDEN[0])
    expected = theirs.eval()(torch.tensor([tokens[0, :36].tolist() + text]))[0]
    for word in WORDS:
        ours = model(tokens)[0, 36:, model.to_single_token(word)]
        assert_close(ours, expected[:, THEIR_WORDS.index(word)], atol=1e-4, rtol=0)
    assert "held_out" in si.evaluate(model, n=2).scores


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_torch(Elsewhere(scale=4), "all-direct", words=THEIR_WORDS), "logits differ"),
        (
            lambda: from_torch(Elsewhere(1, "gelu"), "all-direct", words=THEIR_WORDS),
            "logits differ",
        ),
        (lambda: from_torch(Elsewhere(), "digits-alibi", words=THEIR_WORDS), "logits differ"),
        (lambda: from_torch(Elsewhere(), "all-direct"), "embeds 23 words, and 22 are named"),
        (lambda: from_torch(Elsewhere(), "all-direct", words=THEIR_WORDS[:-1]), r"lacks \['yes'"),
        (lambda: from_torch(nn.Linear(1, 1), "all-direct"), "nn.Embedding called cells"),
        (lambda: tiny_model(positions="rotary").to_torch(), "positions='rotary'"),
        (lambda: tiny_model(own_digits=True).to_torch(), "own_digits"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(call, message):
    torch.manual_seed(0)
    with pytest.raises(si.InputError, match=message):
        call()
