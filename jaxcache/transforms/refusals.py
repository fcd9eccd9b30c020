"""The error for a model that cannot be cached, with the line that is to blame."""

import re

from jax.extend import source_info_util

from jaxcache.graph.graph import Node

# A fault in one of their layers is shown where the model calls that layer.
_LIBRARIES, _DEPTH = re.compile(r"-packages[/\\](equinox|flax|haiku)[/\\]"), 32


class DeployError(ValueError):
    """The model does something that its cached form would get wrong."""


def line_of(node: Node) -> str:
    """A function that is translated from other code gives that code's line as a named scope."""
    scopes = re.findall(r"[^/]+\.py:\d+", str(node.eqn.source_info.name_stack))
    if scopes:
        return scopes[-1]
    frames = source_info_util.summarize(node.eqn.source_info, num_frames=_DEPTH).split("\n")
    return next((x for x in reversed(frames) if not _LIBRARIES.search(x)), frames[-1])


def refusal(node: Node, cause: str) -> DeployError:
    return DeployError(
        f"{cause}, at {line_of(node)}. Only causal softmax attention, causal convolutions and "
        "forward scans may carry anything from one token to another"
    )
