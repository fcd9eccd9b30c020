import json

import pytest
import transformers

import interop
from tests import llamas

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Is <b>2 & {{ 2 }}</b> “four”? 12345 🙂\n"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Why?"},
]

TEMPLATES = {
    "whitespace": """{{- bos_token }}
{% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    [{{ m['role'] | upper }}] {{ m.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
    [ASSISTANT]
{% endif %}
""",
    "json": "{{ messages | tojson }}{{ messages[1] | tojson(indent=2) }}",
    "generation": "{% for m in messages %}{% generation %}"
    "{{ m.content }}{% endgeneration %}{% endfor %}",
    "globals": "{{ strftime_now('%Y') | length }}{{ tools is none }}{{ pad_token is defined }}",
    "namespace": "{% set n = namespace(i=0) %}{% for m in messages %}"
    "{% set n.i = n.i + 1 %}{% endfor %}{{ n.i }}",
}


def their_chat(source, messages):
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    return theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_render_as_in_transformers(chatty, name):
    (chatty / "chat_template.jinja").write_text(TEMPLATES[name])
    assert interop.load_tokenizer(chatty).chat(CHAT) == their_chat(chatty, CHAT)


def test_a_list_of_templates_and_plain_text(chatty):
    config = json.loads((chatty / "tokenizer_config.json").read_text())
    named = {"tool_use": "no", "default": config["chat_template"]}
    config["chat_template"] = [{"name": name, "template": text} for name, text in named.items()]
    (chatty / "tokenizer_config.json").write_text(json.dumps(config))
    ours = interop.load_tokenizer(chatty)
    assert ours.chat(CHAT) == their_chat(chatty, CHAT)
    assert ours.encode("é 🙂") == transformers.AutoTokenizer.from_pretrained(chatty).encode("é 🙂")
    assert ours.decode(ours.encode("é 🙂")) == "é 🙂"


def test_files_saved_on_windows(chatty):
    (chatty / "chat_template.jinja").write_text(TEMPLATES["whitespace"])
    expected = interop.load_tokenizer(chatty).chat(CHAT)
    for path in (*chatty.glob("*.json"), chatty / "chat_template.jinja"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert interop.load_tokenizer(chatty).chat(CHAT) == expected


@pytest.mark.hub
@pytest.mark.parametrize("messages", [CHAT, CHAT[1:2]], ids=["system", "default_system"])
def test_a_real_template(messages):
    assert interop.load_tokenizer(llamas.SMOLLM).chat(messages) == their_chat(
        llamas.SMOLLM, messages
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "chat template failed"),
    ],
)
def test_a_template_is_sandboxed_and_its_faults_are_named(chatty, template, message):
    (chatty / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=message):
        interop.load_tokenizer(chatty).chat("Hi")
