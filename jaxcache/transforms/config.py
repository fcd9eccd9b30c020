"""Settings for transforms, from a dict or a YAML file."""

import dataclasses
import difflib
import inspect
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxcache.transforms.pipeline import Transform

Config = Mapping[str, Any] | str | os.PathLike[str] | None

_SWITCHES = [x.name for x in dataclasses.fields(Transform) if x.type is bool]
_SWITCHES.remove("run_per_graph")  # which the function's signature decides


class _Loader(yaml.SafeLoader):
    """PyYAML's own keeps the last of two equal keys, and reads `1e-20` as a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {twice[0]!r} is given twice")
        return super().construct_mapping(node, deep)


_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, None)


def configured(transforms: Iterable[Transform], config: Config) -> list[Transform]:
    """`config` maps a transform's name to its switches, such as `enabled`, and its own options."""
    by_name: dict[str, Transform] = {}
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise TypeError(f"{transform!r} is no Transform: wrap it, as Transform(fn, stage)")
        if by_name.setdefault(transform.name, transform) is not transform:
            raise ValueError(f"two transforms are named {transform.name!r}")
    if isinstance(config, str | os.PathLike):
        config = _read(Path(config))
    for name, settings in _mapping(config, "the config").items():
        _check_known(name, by_name, "there is no transform")
        by_name[name] = _with_settings(by_name[name], _mapping(settings, f"the config of {name}"))
    return list(by_name.values())


def _with_settings(transform: Transform, settings: Mapping[str, Any]) -> Transform:
    parameters = list(inspect.signature(transform.fn).parameters.values())
    own = {x.name: x for x in parameters[1 + transform.run_per_graph :]}
    if own and (rest := parameters[-1]).kind is rest.VAR_KEYWORD:
        own = dict.fromkeys(settings, own.pop(rest.name)) | own
    switches: dict[str, Any] = {}
    options = dict(transform.options)
    for key, value in settings.items():
        _check_known(key, [*_SWITCHES, *own], f"{transform.name} has no setting")
        kind = bool if key in _SWITCHES else own[key].annotation
        if not _is_of(value, kind):
            wanted = inspect.formatannotation(kind)
            raise TypeError(f"{transform.name}.{key} must be {wanted}, not {value!r}")
        (switches if key in _SWITCHES else options)[key] = value
    return dataclasses.replace(transform, **switches, options=options)


def _is_of(value: Any, kind: Any) -> bool:
    """By an annotation that is a class or a union of them. Any other admits all."""
    try:
        return kind is inspect.Parameter.empty or isinstance(
            value, float | int if kind is float else kind
        )
    except TypeError:
        return True


def _read(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None


def _mapping(value: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{what} must be a mapping, not {value!r}")
    return value or {}


def _check_known(name: Any, known: Iterable[str], fault: str) -> None:
    if name not in (known := list(known)):
        near = difflib.get_close_matches(str(name), known, 1)
        advice = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(known)}"
        raise ValueError(f"{fault} {name!r}. {advice}")
