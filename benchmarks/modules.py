"""`to_function`, beside torch eager, `torch.compile`, and the same model written in Flax."""

import itertools
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn

import interop
from benchmarks.measure import Result, ms, race

WIDTH, TOKENS, LAYERS = 512, 128, 4
CHANNELS = 3, 64, 128, 128, 256, 256, 512


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.self_attn = nnx.MultiHeadAttention(8, WIDTH, decode=False, rngs=rngs)
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.linear1 = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.linear2 = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x = self.norm1(x + self.self_attn(x))
        return self.norm2(x + self.linear2(nnx.relu(self.linear1(x))))


def transformer(rngs: nnx.Rngs):
    layers = (
        nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True)
        for _ in range(LAYERS)
    )
    return (
        nn.Sequential(*layers),
        nnx.Sequential(*(Block(rngs) for _ in range(LAYERS))),
        (TOKENS, WIDTH),
    )


def convolutional(rngs: nnx.Rngs):
    theirs, flax = [], []
    for inputs, outputs in itertools.pairwise(CHANNELS):
        stride = 1 + (outputs > inputs)
        theirs += nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()
        flax.append(nnx.Conv(inputs, outputs, (3, 3), stride, padding=1, rngs=rngs))
        flax += nnx.BatchNorm(outputs, use_running_average=True, rngs=rngs), nnx.relu
    return nn.Sequential(*theirs), nnx.Sequential(*flax), (3, 128, 128)


def sgd(apply):
    def step(weights, x):
        gradients = jax.grad(lambda w: jnp.square(apply(w, x)).mean())(weights)
        return jax.tree.map(lambda w, g: w - 1e-4 * g, weights, gradients)

    return jax.jit(step, donate_argnums=0)


def jax_calls(apply, weights, x):
    forward, step, state = jax.jit(apply), sgd(apply), [jax.tree.map(jnp.copy, weights)]

    def train():
        state[0] = step(state[0], x)
        return jax.block_until_ready(state)

    return lambda: forward(weights, x).block_until_ready(), train


def torch_calls(module, x):
    optimizer = torch.optim.SGD(module.parameters(), 1e-4)

    def train():
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()

    return torch.no_grad()(lambda: module(x)), train


def conversion(name: str, module, x) -> Result:
    interop.to_function(module, x)  # The first imports much of torch.
    ours, theirs = race(
        3,
        ours=lambda: interop.to_function(module, x),
        theirs=lambda: torch.export.export(module, (x,)),
    )
    return Result(
        f"Conversion, {name}", ms(ours), f"{ms(theirs)} (`torch.export`)", theirs / ours, 0.5
    )


def run() -> Iterator[Result]:
    for build in transformer, convolutional:
        module, flax, shape = build(nnx.Rngs(0))
        graph, params, rest = nnx.split(interop.load_into(flax, module.eval()), nnx.Param, ...)
        yield conversion(build.__name__, module, torch.randn(2, *shape))
        for batch in 1, 16:
            x = torch.randn(batch, *shape)
            last = np.moveaxis(x.numpy(), 1, -1) if build is convolutional else x.numpy()
            torch.compiler.reset()
            calls = {
                "ours": jax_calls(*interop.to_function(module, x), interop.to_jax(x)),
                "Flax": jax_calls(
                    lambda w, x, g=graph, r=rest: nnx.merge(g, w, r)(x), params, jnp.array(last)
                ),
                "eager": torch_calls(module, x),
                "compiled": torch_calls(torch.compile(module, dynamic=False), x),
            }
            for i, phase in enumerate(["Forward", "Training step"]):
                contenders = {name: pair[i] for name, pair in calls.items()}
                times = race(9 if batch == 1 else 3, prepare=lambda: time.sleep(0.02), **contenders)
                ours, in_flax, *others = times
                best, peer = min(zip(others, ["eager", "compiled"], strict=True))
                work = f"{phase}, {build.__name__}, batch {batch}"
                yield Result(work, ms(ours), f"{ms(best)} ({peer})", best / ours, 1)
                yield Result(work, ms(ours), f"{ms(in_flax)} (Flax)", in_flax / ours, 1 / 1.1)
