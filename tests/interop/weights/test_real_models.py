"""Published weights, in models written from stock Flax layers."""

import functools

import jax.numpy as jnp
import pytest
import torch
import transformers
from flax import nnx

import interop
from tests.twins import assert_close, assert_same_state, last

pytestmark = pytest.mark.hub
gelu = functools.partial(nnx.gelu, approximate=False)


class ConvNorm(nnx.Module):
    def __init__(self, inputs, outputs, size, stride, rngs):
        self.convolution = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.normalization = nnx.BatchNorm(outputs, use_running_average=True, rngs=rngs)

    def __call__(self, x):
        return self.normalization(self.convolution(x))


class Bottleneck(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs):
        inner = outputs // 4
        shapes = (inputs, inner, 1, 1), (inner, inner, 3, stride), (inner, outputs, 1, 1)
        self.layer = nnx.List([ConvNorm(*shape, rngs) for shape in shapes])
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, rngs) if inputs != outputs else None

    def __call__(self, x):
        y = self.layer[2](nnx.relu(self.layer[1](nnx.relu(self.layer[0](x)))))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(self, rngs):
        self.stem, stages, inputs = ConvNorm(3, 64, 7, 2, rngs), [], 64
        for depth, width in (3, 256), (4, 512), (6, 1024), (3, 2048):
            blocks = [Bottleneck(inputs, width, 1 if inputs == 64 else 2, rngs)]
            blocks += [Bottleneck(width, width, 1, rngs) for _ in range(depth - 1)]
            stages.append(nnx.Sequential(*blocks))
            inputs = width
        self.stages, self.head = nnx.Sequential(*stages), nnx.Linear(2048, 1000, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.head(self.stages(x).mean((1, 2)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(12, 768, decode=False, rngs=rngs)
        self.norm1, self.norm2 = (nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs) for _ in range(2))
        self.up, self.down = nnx.Linear(768, 3072, rngs=rngs), nnx.Linear(3072, 768, rngs=rngs)


class Bert(nnx.Module):
    def __init__(self, rngs):
        self.word, self.position, self.token_type = (
            nnx.Embed(count, 768, rngs=rngs) for count in (30522, 512, 2)
        )
        self.norm = nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs)
        self.layer = nnx.List([Block(rngs) for _ in range(12)])

    def __call__(self, ids):
        places = jnp.arange(ids.shape[1])[None]
        x = self.norm(self.word(ids) + self.position(places) + self.token_type(0 * ids))
        for block in self.layer:
            x = block.norm1(x + block.attention(x))
            x = block.norm2(x + block.down(gelu(block.up(x))))
        return x


class ViT(nnx.Module):
    def __init__(self, rngs):
        self.projection = nnx.Conv(3, 768, (16, 16), 16, padding="VALID", rngs=rngs)
        self.cls_token = nnx.Param(jnp.zeros((1, 1, 768)))
        self.position_embeddings = nnx.Param(jnp.zeros((1, 197, 768)))
        self.layer = nnx.vmap(Block)(rngs.split(12))
        self.layernorm = nnx.LayerNorm(768, epsilon=1e-12, rngs=rngs)
        self.classifier = nnx.Linear(768, 1000, rngs=rngs)

    def __call__(self, image):
        def step(x, block):
            x += block.attention(block.norm1(x))
            return x + block.down(gelu(block.up(block.norm2(x))))

        x = jnp.concatenate([self.cls_token[...], self.projection(image).reshape(1, -1, 768)], 1)
        x = nnx.scan(step, out_axes=nnx.Carry)(x + self.position_embeddings[...], self.layer)
        return self.classifier(self.layernorm(x)[:, 0])


BLOCK_RULES = {
    r"attention\.(self|attention)\.": "attention.",
    r"attention\.output\.dense": "attention.out",
    r"attention\.output\.LayerNorm|layernorm_before": "norm1",
    r"output\.LayerNorm|layernorm_after": "norm2",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
}


def load(kind, name, rename):
    model = interop.load_into(nnx.eval_shape(lambda: kind(nnx.Rngs(0))), name, rename)
    source = interop.to_torch(interop.read_checkpoint(name))
    assert_same_state(interop.state_dict(model, rename, like=name), source)
    return model


@torch.no_grad()
def test_resnet(tmp_path):
    name, image = "microsoft/resnet-50", torch.rand(1, 3, 224, 224)
    rename = {
        r"^resnet\.embedder\.embedder": "stem",
        r"^resnet\.encoder\.": "",
        r"classifier\.1": "head",
    }
    model = load(ResNet, name, rename)
    original = transformers.AutoModelForImageClassification.from_pretrained(name)
    assert_close(model(last(image)), original(image).logits, 1e-4)
    assert interop.compare(original, model, image, rename=rename).skipped == []

    model.head.bias[...] += 1
    interop.write_checkpoint(tmp_path, interop.state_dict(model, rename, like=name), like=name)
    back, info = type(original).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_close(model(last(image)), back(image).logits, 1e-4)
    assert (tmp_path / "preprocessor_config.json").exists()


@torch.no_grad()
def test_bert():
    name, ids = "google-bert/bert-base-uncased", [[101, 1996, 3712, 2003, 2630, 1012, 102]]
    rename = {r"^cls\.|pooler|position_ids": None, r"embeddings\.LayerNorm": "norm"}
    rename |= {r"embeddings\.(\w+)_embeddings": r"\1", r"^bert\.(encoder\.)?": ""} | BLOCK_RULES
    want = transformers.AutoModel.from_pretrained(name)(torch.tensor(ids)).last_hidden_state
    assert_close(load(Bert, name, rename)(jnp.array(ids)), want, 1e-4)


@torch.no_grad()
def test_vit():
    name, image = "google/vit-base-patch16-224", torch.rand(1, 3, 224, 224)
    rename = {r"^vit\.(embeddings\.(patch_embeddings\.)?|encoder\.)?": ""} | BLOCK_RULES
    rename[r"^layer\.(\d+)\."] = interop.Stack("layer.")
    want = transformers.AutoModelForImageClassification.from_pretrained(name)(image).logits
    assert_close(load(ViT, name, rename)(last(image)), want, 1e-4)
