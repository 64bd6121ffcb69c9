"""Fake tensors refuse operands from another device, so these catch one made on the wrong device.

The other device is "meta": a CPU build of torch cannot index even a fake CUDA tensor.
"""

import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from torch._subclasses.fake_tensor import FakeTensorMode

from sudoku_interp.model.prefix import Prefix


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
@torch.no_grad()
def test_tensors_follow_the_model(norm, positions):
    model = tiny_model(norm, positions)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, weight in module._parameters.items():
                module._parameters[name] = torch.empty(weight.shape, device="meta")
        with pytest.raises(RuntimeError, match="device"):
            model.W_E + torch.zeros(model.W_E.shape)
        with pytest.raises(RuntimeError, match="device"):
            model.W_U @ torch.zeros(model.W_E.shape)
        tokens = torch.zeros(2, 76, dtype=torch.long, device="meta")
        assert model(tokens).is_meta
        grid, ids = Prefix.of_grid(model, tokens[:, :36]), model.position_ids(tokens)
        assert grid.extend(tokens[:, 36:], ids)[0].is_meta
