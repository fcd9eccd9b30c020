import json
import shutil

import pytest
import tokenizers


@pytest.fixture
def chatty(tiny, tmp_path):
    """The small Llama's folder, with a byte-level tokenizer and a chat template."""
    folder = shutil.copytree(tiny[0], tmp_path / "model")
    backend = tokenizers.ByteLevelBPETokenizer()
    words = [f"{a}{b}{c} é{a}" for a in "abcdefghij" for b in "klmnopqrst" for c in "uvwxyz"]
    backend.train_from_iterator(
        words * 2, 1000, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}Q: {{ messages[0].content }} A:",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
