"""For tests that hold a Flax model beside its torch original."""

import jax
import numpy as np
import torch
from flax import nnx


def rngs():
    return {"rngs": nnx.Rngs(0)}


def shaken(module):
    """`module` for inference, with no weight or statistic left at a value that hides a fault."""
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.2 * torch.rand_like(tensor)
    return module.eval()


def last(x):
    return np.moveaxis(x.detach().numpy(), 1, -1)


def assert_close(got, want, tolerance=1e-5):
    want = want.detach().numpy() if torch.is_tensor(want) else want
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, atol=tolerance, rtol=tolerance)


def assert_same_state(arrays, module):
    state = module if isinstance(module, dict) else module.state_dict()
    assert arrays.keys() == state.keys()
    for name, array in arrays.items():
        assert array.flags.c_contiguous
        np.testing.assert_array_equal(array, state[name].numpy(), name, strict=True)


class Parts(nnx.Module):
    """A module with the given attributes, whose call is `forward(self, ...)`."""

    def __init__(self, forward=None, **parts):
        self.forward = forward
        for name, part in parts.items():
            setattr(self, name, nnx.List(part) if isinstance(part, list) else part)

    def __call__(self, *args):
        return self.forward(self, *args)


class TorchParts(torch.nn.Module):
    def __init__(self, run=None, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, torch.nn.ModuleList(part) if isinstance(part, list) else part)

    def forward(self, *args):
        return self.run(self, *args)


def abstract_variables(module, *inputs):
    return jax.eval_shape(module.init, jax.random.key(0), *inputs)
