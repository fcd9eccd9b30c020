"""Export makes a subgraph of each `autocast` region, which would hide its views and writes."""

from typing import Any

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast


def inline_regions(module: Any) -> None:
    graph, region = module.graph, torch.ops.higher_order.wrap_with_autocast
    for node in graph.find_nodes(op="call_function", target=region):
        options, (body, *operands) = node.args[:4], node.args[4:]
        inline_regions(inner := getattr(module, body.target))
        for own in inner.graph.find_nodes(op="get_attr"):
            branch, own.target = getattr(inner, own.target), f"{body.target}_{own.target}"
            setattr(module, own.target, branch)
        with graph.inserting_before(node):
            entered = graph.call_function(_enter_autocast, options)
            inputs = dict(zip(inner.graph.find_nodes(op="placeholder"), operands, strict=True))
            results = graph.graph_copy(inner.graph, inputs)
            graph.call_function(_exit_autocast, (entered,))
        for item in list(node.users):
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(node)
        graph.erase_node(body)
        delattr(module, body.target)
