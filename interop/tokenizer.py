"""A model's tokenizer and chat template, without transformers."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from interop import chat_template
from interop.source import Source, SourceName

_SPECIAL = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer and chat template, as `load_tokenizer` gives them.

    `backend` is the `tokenizers.Tokenizer` that does the work.
    """

    backend: tokenizers.Tokenizer = dataclasses.field(repr=False)
    template: str | None = dataclasses.field(repr=False)
    special_tokens: Mapping[str, str]

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with any start token that the model expects."""
        return self.backend.encode(text).ids

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The ids that ask the model for its next turn. A string is one message from the user."""
        if self.template is None:
            raise ValueError("this model has no chat template: use `encode`")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        known = {**self.special_tokens, "messages": messages, "add_generation_prompt": True}
        text = chat_template.render(self.template, **known | variables)
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens."""
        return self.backend.decode(list(ids), skip_special_tokens=True)


def load_tokenizer(path_or_repo: SourceName | Source, *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of a model in a folder or on the hub, from its `tokenizer.json`."""
    source = Source.of(path_or_repo, revision)
    path, template_path = source.folder / "tokenizer.json", source.folder / "chat_template.jinja"
    if not path.exists():
        raise FileNotFoundError(f"{source} has no tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a tokenizer: {error}") from None
    # A file saved after training may still cut and pad every text.
    backend.no_truncation()
    backend.no_padding()

    config = source.json("tokenizer_config.json", required=False)
    template = config.get("chat_template")
    if template_path.exists():
        template = template_path.read_text("utf-8-sig")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    named = source.json("special_tokens_map.json", required=False) | config
    tokens = {f"{name}_token": named.get(f"{name}_token") for name in _SPECIAL}
    special = {k: v["content"] if isinstance(v, dict) else v for k, v in tokens.items() if v}
    return Tokenizer(backend, template, special)
