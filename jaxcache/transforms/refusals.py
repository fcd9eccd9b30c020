"""The error for a model that cannot be cached, with the line that is to blame."""

import re

from jax.extend import source_info_util

from jaxcache.graph.graph import Node


class DeployError(ValueError):
    """The model does something that its cached form would get wrong."""


def line_of(node: Node) -> str:
    """A function that is translated from other code gives that code's line as a named scope."""
    scopes = re.findall(r"[^/]+\.py:\d+", str(node.eqn.source_info.name_stack))
    return scopes[-1] if scopes else source_info_util.summarize(node.eqn.source_info)


def refusal(node: Node, cause: str) -> DeployError:
    return DeployError(
        f"{cause}, at {line_of(node)}. Only causal softmax attention, causal convolutions and "
        "forward scans may carry anything from one token to another"
    )
