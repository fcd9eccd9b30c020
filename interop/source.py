"""Where a model's files are: a folder, or one revision of a repository on the Hugging Face Hub."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

SourceName = str | os.PathLike[str]

# The names that transformers and diffusers give to weights, in the order that they are tried.
WEIGHT_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
INDEX_SUFFIX = ".index.json"

# All that is known of a model before its weights are worth downloading.
_DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    *(name + INDEX_SUFFIX for name in WEIGHT_FILES),
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


@dataclasses.dataclass(frozen=True)
class Source:
    """`folder` holds a model's descriptions. A `repository`'s other files are fetched on demand."""

    folder: Path
    repository: str | None = None

    @classmethod
    def of(cls, name: "SourceName | Source", revision: str | None = None) -> "Source":
        """A folder if `name` is one, and otherwise the repository of that name."""
        if isinstance(name, Source):
            return name
        text = os.fspath(name)
        path = Path(text).expanduser()
        if text and path.is_dir():
            return cls(path)
        if path.is_file():
            raise NotADirectoryError(f"{text} is a file: give the folder that holds the model")
        if not isinstance(name, str) or text.startswith((".", "/", "~")):
            raise FileNotFoundError(f"{text} does not exist")
        return cls(_download(text, revision, _DESCRIPTIONS), text)

    def __str__(self) -> str:
        return self.repository or str(self.folder)

    def fetch(self, patterns: Iterable[str]) -> None:
        """Downloads the files that match, from the commit that the descriptions came from."""
        if self.repository is not None:
            # The client warns if nothing matches, so it is also asked for a file that it has.
            _download(self.repository, self.folder.name, [*patterns, "config.json"])

    def json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        """The object in a JSON file. A missing file that is not `required` is an empty one."""
        path = self.folder / name
        if not path.exists():
            if required:
                raise FileNotFoundError(f"{self} has no {name}")
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} does not hold a JSON object")
        return content


def _download(repository: str, revision: str | None, patterns: Iterable[str]) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=list(patterns)
        )
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{repository} is gated: accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FileNotFoundError(
            f"{repository!r} is neither a folder nor a model on the Hugging Face Hub "
            "(a private one needs `hf auth login`)"
        ) from error
    # A connection that breaks raises the HTTP library's own error, which is no `OSError`.
    except (errors.HTTPError, errors.LocalEntryNotFoundError) as error:
        reason = error.__cause__ or error
        cause = str(reason).strip().partition("\n")[0] or type(reason).__name__
        raise OSError(
            f"{repository!r} is not a folder, and the Hugging Face Hub did not provide it: {cause}"
        ) from error
    return Path(folder)
