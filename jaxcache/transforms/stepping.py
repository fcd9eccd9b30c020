"""A module's `step` and `init_cache`, as `jc.Model` describes them."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jaxcache import kv
from jaxcache.generation.model import check_is_read
from jaxcache.kv.steps import last_token
from jaxcache.transforms.export import names_of_calls
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Module, whole
from jaxcache.transforms.refusals import DeployError
from jaxcache.transforms.running import Runner


def set_up_caches(module: Module) -> tuple[Module, Info]:
    steps = _Steps(module)
    module = module.replace(step=steps.step, init_cache=steps.init_cache)
    return module, Info(num_matches=len(steps.operations))


def compile_step(module: Module) -> tuple[Module, Info]:
    """Each shape compiles when it is first used. `generate` makes it part of its own program."""
    if module.step is None:
        raise ValueError("there is no step to compile: set_up_caches makes it")
    jitted = jax.jit(module.step, static_argnames="last_only")

    @functools.wraps(module.step)
    def step(params: Any, *args: Any, **kwargs: Any) -> Any:
        check_is_read(params)
        return jitted(params, *args, **kwargs)

    return module.replace(step=step), Info.of(1)


class _Steps:
    """Holds no weights, so that a model whose `params` are replaced lets go of the old ones."""

    def __init__(self, module: Module) -> None:
        self._host, self._signatures = module.host, module.signatures
        self._parameters, self._max_length = module.parameters, module.max_length or 0
        self._inputs = set(module.inputs)
        self._runners = {
            name: Runner(graph, module.signatures[name].places)
            for name, graph in module.graphs.items()
        }
        self.operations = [x for runner in self._runners.values() for x in runner.operations]

    def init_cache(self, batch: int, max_length: int, kind: Any = None) -> kv.Layers:
        return kv.Layers(operation.init(batch, max_length, kind) for operation in self.operations)

    def step(
        self,
        params: Any,
        cache: Any,
        tokens: Any,
        positions: Any,
        *,
        last_only: bool = False,
        **inputs: Any,
    ) -> tuple[jax.Array, Any]:
        if set(inputs) != self._inputs:
            raise TypeError(
                f"the model was deployed with inputs {sorted(self._inputs)}, not {sorted(inputs)}"
            )
        weights, now = self._parameters.with_parts(params), kv.step(positions, cache)
        call = functools.partial(self._host, self._parameters.tree(weights))
        tokens = jnp.where(now.positions < 0, 0, jnp.asarray(tokens))
        if cache is None:  # The functions as they were written keep their own derivatives.
            functions = {name: x.function for name, x in self._signatures.items()}
            logits = call(functions, tokens, now.positions, **inputs)
            return last_token(logits, now.positions) if last_only else logits, None
        if len(cache) != len(self.operations):
            raise ValueError(f"the cache has {len(cache)} layers, not {len(self.operations)}")

        layers, written, name_of_next, calls = iter(cache), [], names_of_calls(), []

        def run(name: str, /, *args: Any, **kwargs: Any) -> Any:
            calls.append(name := name_of_next(name))
            self._check_calls(calls, list(self._runners)[: len(calls)])
            runner, leaves = self._runners[name], jax.tree.leaves((args, kwargs))
            own = list(itertools.islice(layers, len(runner.operations)))
            results, own = runner(weights, leaves, own, now, last_only and self._host is whole)
            written.extend(own)
            return self._signatures[name].treedef.unflatten(results)

        graphs = {name: functools.partial(run, name) for name in self._runners}
        logits = call(graphs, tokens, jnp.maximum(now.positions, 0), **inputs)
        self._check_calls(calls, list(self._runners))
        logits = last_token(logits, now.positions) if last_only else logits
        is_too_long = (now.lengths > self._max_length)[:, None, None]
        return jnp.where(is_too_long, jnp.nan, logits), kv.Layers(written)

    def _check_calls(self, calls: list[str], wanted: list[str]) -> None:
        if calls != wanted:
            raise DeployError(f"the host must call {list(self._runners)} each time, not {calls}")
