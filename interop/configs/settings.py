"""Reading one setting, checked."""

from typing import Any

Config = dict[str, Any]

_MAX_LAYERS = 1024
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def setting(config: Config, name: str, default: Any) -> Any:
    """`config[name]`, checked to be of the kind that `default` is. Numbers must be positive."""
    if (value := config.get(name)) is None:
        return default
    kinds = (int, float) if isinstance(default, float) else (type(default),)
    if type(value) not in kinds or (type(value) in (int, float) and not value > 0):
        wanted = {int: "a positive integer", float: "a positive number", bool: "true or false"}
        wanted |= {str: "a string", dict: "an object", list: "a list"}
        raise ValueError(f"{name} in config.json is {value!r}, not {wanted[type(default)]}")
    return value


def optional(config: Config, name: str, default: Any) -> Any:
    """As `setting`, but null turns it off."""
    return None if name in config and config[name] is None else setting(config, name, default)


def layer_count(config: Config, name: str, default: int) -> int:
    if (count := setting(config, name, default)) > _MAX_LAYERS:
        raise unsupported(name, count, f"up to {_MAX_LAYERS}")
    return count


def activation(config: Config, name: str, default: str) -> str:
    if (value := setting(config, name, default)) not in _ACTIVATIONS:
        raise unsupported(name, value, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[value]


def check_usual(config: Config, **usual: bool) -> None:
    """Refuses a config in which any of these settings is not on, or off, as is `usual`."""
    for name, is_on in usual.items():
        if bool(config.get(name, is_on)) != is_on:
            raise unsupported(name, config[name], "its default")


def unsupported(name: str, value: Any, supported: str) -> ValueError:
    return ValueError(f"{name}={value!r} in config.json is not supported (only: {supported})")
