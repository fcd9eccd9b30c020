import pytest
import torch
import transformers
from torch import nn

import interop
import jaxcache as jc


def test_layer_by_layer_equals_the_whole_model(tiny):
    model = tiny[1].model
    ids = torch.randint(100, (3, 2, 7), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    batches = [{"input_ids": batch, "attention_mask": mask} for batch in ids]
    cache = interop.capture_inputs(model, model.layers[0], batches, to="disk")
    first = cache.fetch(0)
    assert not any(isinstance(value, transformers.Cache) for value in first.values())
    assert (first["use_cache"], first["hidden_states"].requires_grad) == (False, False)
    assert cache.size() == jc.report(cache) != jc.Report(0, 0, 0)
    for layer in model.layers:
        layer(**cache.fetch(0))  # a call to gather statistics must leave no trace
        cache = cache.map(lambda batch, layer=layer: {"hidden_states": layer(**batch)})
    for batch, result in zip(batches, cache, strict=True):
        assert torch.equal(model.norm(result["hidden_states"]), model(**batch).last_hidden_state)
    assert not model.layers[0]._forward_pre_hooks


class Block(nn.Module):
    def forward(self, x, scale=1, unused=None, **extra):
        raise AssertionError("the layer itself must not run")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.spare = Block(), Block()

    def forward(self, x, call=True):
        assert not torch.is_grad_enabled()
        try:
            return call and self.block(x + 1, 2, tag="t")
        except Exception:
            return None


def test_arguments_are_named_and_batches_take_any_form():
    x = torch.zeros(1)
    cache = interop.capture_inputs(Model(), "block", [x, (x + 1,), {"x": x + 2}])
    assert list(cache) == [{"x": x + i, "scale": 2, "tag": "t"} for i in (1, 2, 3)]
    assert torch.is_grad_enabled()


def test_a_layer_that_is_not_called_is_an_error():
    model = Model()
    with pytest.raises(ValueError, match="did not call this Block on batch 1"):
        interop.capture_inputs(model, model.block, [(1,), (1, False)])
    assert not model.block._forward_pre_hooks


def test_a_layer_that_is_offloaded_can_be_captured():
    model = nn.Sequential(nn.ReLU(), nn.Linear(2, 2))
    interop.module_stages({"layer": model[1]}, "disk")
    assert interop.capture_inputs(model, "1", [-torch.ones(2)])[0]["input"].tolist() == [0, 0]
