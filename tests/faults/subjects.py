"""Small things to break, whose right results NumPy gives."""

import os

import jax
import jax.numpy as jnp
import numpy as np

import interop
import jaxcache as jc
from jaxcache import kv

WIDTH = 128
MATRIX_BYTES = WIDTH * WIDTH * 4
X = np.arange(WIDTH, dtype=np.float32)
BUDGETS = {
    "resident": {},
    "host": {"device_memory": 5 * MATRIX_BYTES},
    "disk": {"device_memory": 5 * MATRIX_BYTES, "host_memory": 0},
}


def matrices(seed, count=6):
    """Permutations, so that every product is exact."""
    rng = np.random.default_rng(seed)
    return {f"w{i}": rng.permutation(np.eye(WIDTH, dtype=np.float32)) for i in range(count)}


def chain(weights, x):
    for w in weights.values():
        x = x @ w
    return x


def streamed():
    return jc.stream(chain, 3 * MATRIX_BYTES)


def written(path, weights, **options):
    interop.write_checkpoint(path, weights, overwrite=True, **options)
    return interop.read_checkpoint(path)


def language_model(weights):
    """Each token is the one before, permuted. It attends to a window that holds only itself."""

    def step(params, cache, tokens, positions, *, last_only=False):
        x = jax.nn.one_hot(tokens, WIDTH)[:, :, None]
        x, cache = kv.attend(cache, x, x, x, positions, mask=kv.masks.sliding(1))
        return chain(params, x[:, :, 0]), cache

    def init_cache(batch, max_length, kind=None):
        return (kind or kv.Sliding(1)).init(batch, max_length, 1, WIDTH, jnp.float32)

    return jc.Model(weights, step, init_cache)


def continuation(weights, token, count):
    following = chain(weights, np.eye(WIDTH)).argmax(1).tolist()
    return [token := following[token] for _ in range(count)]


def contents(folder):
    """All that is under `folder`: each file's bytes, and None for a folder."""
    paths = folder.rglob("*")
    return {x.relative_to(folder): x.read_bytes() if x.is_file() else None for x in paths}


def descriptors():
    return len(os.listdir("/dev/fd"))
