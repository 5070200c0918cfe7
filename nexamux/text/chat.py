"""A conversation as the token ids that the model was trained to continue."""

from collections.abc import Mapping, Sequence

from nexamux.errors import RequestError
from nexamux.text.sandbox import render_template
from nexamux.text.settings import is_bitnet_2b4t
from nexamux.text.shielding import shield, without_surrogates
from nexamux.text.tokenizer import Tokenizer
from nexamux.weights.file import ModelFile

_BITNET_TEMPLATE = (
    "{{ bos_token }}"
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content | trim }}<|eot_id|>{% endfor %}"
    "Assistant: "
)
_CHATML_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)


def encode_chat(
    file: ModelFile,
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, str]],
    template_options: Mapping[str, bool | int | str] | None = None,
) -> list[int]:
    """Ends with the opening of the assistant's turn. `template_options` are extra template variables."""
    variables: dict[str, object] = {
        "messages": [_as_text_message(tokenizer, message) for message in messages],
        "add_generation_prompt": True,
        "bos_token": _spelling(tokenizer, tokenizer.settings.bos),
        "eos_token": _spelling(tokenizer, tokenizer.settings.eos),
        "tools": None,
        "documents": None,
    }
    for name, value in (template_options or {}).items():
        if name in variables:
            raise RequestError(f"The template variable {name!r} can't be set.", "chat_template_kwargs")
        variables[name] = _as_text(tokenizer, value) if isinstance(value, str) else value
    return tokenizer.encode_shielded(render_template(_template_source(file, tokenizer), variables))


def _template_source(file: ModelFile, tokenizer: Tokenizer) -> str:
    if is_bitnet_2b4t(file):
        return _BITNET_TEMPLATE
    if source := file.get("tokenizer.chat_template", str, ""):
        return source
    if {"<|im_start|>", "<|im_end|>"} <= tokenizer.controls.tokens.keys():
        return _CHATML_TEMPLATE
    raise RequestError("This model has no chat template; send it a prompt at /v1/completions.", "messages")


def _spelling(tokenizer: Tokenizer, token: int | None) -> str:
    return "" if token is None else tokenizer.token_bytes(token).decode(errors="replace")


def _as_text_message(tokenizer: Tokenizer, message: Mapping[str, str]) -> dict[str, str]:
    fields = {name: _as_text(tokenizer, text) for name, text in message.items()}
    # Some templates build a control token around the role, so only a plain word may go through as it is.
    if not message["role"].isidentifier():
        role = without_surrogates(message["role"])
        fields["role"] = shield(role, range(len(role)))
    return fields


def _as_text(tokenizer: Tokenizer, text: str) -> str:
    text = without_surrogates(text)
    return shield(text, tokenizer.controls.possible_starts(text))
