"""`deploy`, and the transforms that it runs."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxcache.generation.model import Model
from jaxcache.transforms import (
    checking,
    cleaning,
    convolution,
    indexing,
    recurrence,
    stepping,
    weights,
)
from jaxcache.transforms.attention import match_attention
from jaxcache.transforms.config import Config, configured
from jaxcache.transforms.drawing import Picture, draw, picture
from jaxcache.transforms.export import export
from jaxcache.transforms.fusion import fuse_projections
from jaxcache.transforms.heads import insert_attention
from jaxcache.transforms.latents import absorb_latents
from jaxcache.transforms.module import Factory, Module, whole
from jaxcache.transforms.pipeline import Report, Transform, run
from jaxcache.transforms.probing import learn_masks
from jaxcache.transforms.projections import match_projections
from jaxcache.transforms.resizing import narrow_to_one_token
from jaxcache.transforms.unrolling import unroll_layers

_on_module = functools.partial(Transform, run_per_graph=False)

PIPELINE = (
    _on_module(weights.build_model, "factory"),
    _on_module(export, "export"),
    Transform(unroll_layers, "post_export"),
    Transform(cleaning.remove_no_ops, "post_export"),
    Transform(cleaning.remove_dead_code, "post_export"),
    Transform(cleaning.merge_common_subexpressions, "post_export"),
    Transform(indexing.remove_own_indices, "post_export"),
    _on_module(indexing.limit_length, "post_export"),
    Transform(match_attention, "pattern_matcher", needs_clean_graph=True, needs_valid_shapes=True),
    Transform(convolution.match_convolutions, "pattern_matcher"),
    Transform(recurrence.match_recurrences, "pattern_matcher"),
    Transform(match_projections, "pattern_matcher", leaves_clean_graph=True),
    _on_module(weights.shard, "sharding"),
    _on_module(weights.load_weights, "weight_load"),
    _on_module(fuse_projections, "post_load_fusion"),
    Transform(learn_masks, "cache_init"),
    Transform(narrow_to_one_token, "cache_init"),
    Transform(insert_attention, "cache_init"),
    Transform(absorb_latents, "cache_init"),
    Transform(convolution.insert_convolutions, "cache_init"),
    Transform(recurrence.insert_recurrences, "cache_init"),
    _on_module(draw, "visualize", enabled=False),
    _on_module(stepping.set_up_caches, "compile", needs_valid_shapes=True),
    _on_module(stepping.compile_step, "compile"),
    _on_module(checking.check, "compile"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Deployed(Model):
    """What `deploy` returns: a `jc.Model` whose `params` are a dict by dotted path.

    Weights that were fused have their paths joined by `+`.

    Attributes:
        report: Each transform, with its matches and its time.
        pictures: Of each graph, if `draw` was enabled.
    """

    report: Report = dataclasses.field(default_factory=Report, repr=False)
    pictures: Mapping[str, Picture] = dataclasses.field(default_factory=dict, repr=False)


def deploy(
    apply: Callable[..., Any] | Module | None = None,
    params: Any = None,
    *,
    factory: Factory | None = None,
    inputs: Mapping[str, Any] | None = None,
    eos_token_ids: int | Iterable[int] | None = None,
    max_length: int | None = None,
    mesh: jax.sharding.Mesh | None = None,
    check: bool = True,
    config: Config = None,
    transforms: Iterable[Transform] = (),
) -> Deployed:
    """A model for `jc.generate`, with a cache, from one that was written without.

    Args:
        apply: `apply(params, tokens, positions, **inputs)` gives logits. Or a `Module`.
        params: Any pytree or NNX module, in any tier.
        factory: In place of both, to read the weights only once the graphs are ready.
        inputs: An example of each, with the batch as its first axis.
        eos_token_ids: The tokens that end a text.
        max_length: The most positions to be ready for: by default 131,072 or what the model takes.
        mesh: To shard the projections along its last axis.
        check: Whether to compare the result with the original on a short text.
        config: Settings by the names of transforms, as a dict or the path of a YAML file.
        transforms: More of them. Each runs after those of its stage in `PIPELINE`.

    Raises:
        DeployError: If the model mixes tokens in a way that cannot be cached.

    >>> import jax.numpy as jnp, jaxcache as jc
    >>> def apply(table, tokens, positions):
    ...     x = table[tokens][:, :, None]
    ...     return jax.nn.dot_product_attention(x, x, x, is_causal=True)[:, :, 0] @ table.T
    >>> model = deploy(apply, jnp.eye(8))
    >>> model.report["match_attention"].info.num_matches, jc.generate(model, [[1, 2, 2]], 2)
    (1, [[2, 2]])
    """
    module = _module(apply, params, factory)
    if max_length is not None and operator.index(max_length) < 1:
        raise ValueError(f"max_length must be at least 1, not {max_length}")
    ends = eos_token_ids if isinstance(eos_token_ids, Iterable) else [eos_token_ids]
    module = module.replace(
        inputs=jax.tree.map(np.asarray, dict(inputs or module.inputs)),
        eos_token_ids=tuple(operator.index(x) for x in ends if x is not None)
        or module.eos_token_ids,
        max_length=max_length or module.max_length,
    )
    given = {"shard": {"mesh": mesh}, "check": {"enabled": check}}
    module, report = run(module, configured(configured((*PIPELINE, *transforms), given), config))
    if module.step is None:
        raise ValueError(f"the pipeline made no model:\n{report}")
    model = module.params, module.step, module.init_cache, module.eos_token_ids
    return Deployed(*model, max_length=module.max_length, report=report, pictures=module.pictures)


def picture_of(apply: Callable[..., Any], params: Any, **inputs: Any) -> Picture:
    """The graph of `apply` as it was written, to set beside that of the deployed model.

    The result shows itself in a notebook, and has the picture's text as `svg`.
    """
    module, _ = export(_module(apply, params, None).replace(inputs=inputs))
    return picture(module.graphs["model"], module.sizes)


def _module(apply: Any, params: Any, factory: Factory | None) -> Module:
    if (apply is None) == (factory is None):
        raise TypeError("deploy takes a model or a factory, and only one of them")
    if apply is None or isinstance(apply, Module):
        if params is not None:
            raise TypeError("a Module or a factory has its own params")
        if not isinstance(factory, Factory | None):
            raise TypeError(f"factory must be a Factory(build, load), not {factory!r:.80}")
        return apply or Module(whole, None, {}, factory=factory)
    if not callable(apply):
        raise TypeError(f"apply must be a function or a Module, not a {type(apply).__name__}")
    return Module(whole, params, {"model": apply})
