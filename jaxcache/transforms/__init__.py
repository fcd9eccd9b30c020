"""The pipeline that rewrites a model with no cache into one that `jc.generate` decodes."""

from jaxcache.graph.editing import Editor, rewrite
from jaxcache.graph.graph import Graph, Node
from jaxcache.transforms.deployment import PIPELINE, Deployed, deploy, picture_of
from jaxcache.transforms.info import Info
from jaxcache.transforms.module import Factory, Module
from jaxcache.transforms.pipeline import STAGES, Transform, run
from jaxcache.transforms.refusals import DeployError

__all__ = [
    "PIPELINE",
    "STAGES",
    "DeployError",
    "Deployed",
    "Editor",
    "Factory",
    "Graph",
    "Info",
    "Module",
    "Node",
    "Transform",
    "deploy",
    "picture_of",
    "rewrite",
    "run",
]
