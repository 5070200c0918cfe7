"""Ollama's own conversions, read as the usual kind of GGUF with only their text model.

They carry the encoders for images and sound, name some things differently, and leave out what Ollama's code
supplies. Whatever isn't mapped here reaches the architecture as it is, and so is honoured or refused there.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from nexamux.weights.header import Array, Header, Value, check_vocabulary, shortened
from nexamux.weights.tensor import Tensor

_TOKENIZER, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_NOT_TEXT_TENSORS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_NOT_TEXT_KEY = re.compile(r"(vision|audio|mm|image)[._]|spatial_merge_size$|(rope\.)?mrope_")
_LLAMA3_TOKENS, _LLAMA3_BOS = 128_256, 128_000
_GEMMA3_1B_LAYERS, _STRETCHED_GEMMA3_LAYERS = 26, (34, 48, 62)

_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages if turn.role in ('user', 'assistant') %}"
    "<start_of_turn>{{ turn.role | replace('assistant', 'model') }}\n{{ turn.content | trim }}<end_of_turn>\n"
    "{% endfor %}{{ '<start_of_turn>model\\n' }}"
)
_GEMMA4_TEMPLATE = (
    "{{ bos_token }}"
    "{% if enable_thinking and messages[0].role != 'system' %}<|turn>system\n<|think|>\n<turn|>\n{% endif %}"
    "{% for turn in messages if turn.role != 'tool' %}"
    "<|turn>{{ turn.role | replace('assistant', 'model') }}\n"
    "{% if enable_thinking and loop.first and turn.role == 'system' %}<|think|>\n{% endif %}"
    "{{ turn.content | trim }}<turn|>\n{% endfor %}{{ '<|turn>model\\n' }}"
)
_GEMMA4_NO_THOUGHT = "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"
_QWEN35_TEMPLATE = (
    "{% for turn in messages if turn.role != 'tool' %}"
    "<|im_start|>{{ turn.role }}\n{{ turn.content | trim }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n<think>\\n' }}{{ '\\n</think>\\n\\n' if enable_thinking is false else '' }}"
)
_MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if turn.role == 'system' %}[SYSTEM_PROMPT]{{ turn.content }}[/SYSTEM_PROMPT]"
    "{% elif turn.role == 'user' %}[INST]{{ turn.content }}[/INST]"
    "{% elif turn.role == 'assistant' %}{{ turn.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


class _Model:
    def __init__(self, header: Header, read: Callable[[int, int], bytes]) -> None:
        self.read, prefix = read, f"{header.metadata['general.architecture']}."
        self.settings = {
            k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)
        }
        self.others = {key: value for key, value in header.metadata.items() if not key.startswith(prefix)}
        self.tensors: dict[str, Tensor] = dict(header.tensors)

    def keep_only_text(self) -> bool:
        """Returns whether there was more, as only Ollama's files have."""
        count = len(self.tensors) + len(self.settings)
        self.tensors = {name: t for name, t in self.tensors.items() if not name.startswith(_NOT_TEXT_TENSORS)}
        self.settings = {key: value for key, value in self.settings.items() if not _NOT_TEXT_KEY.match(key)}
        return len(self.tensors) + len(self.settings) < count

    def rename_settings(self, names: dict[str, str]) -> bool:
        """Returns whether it had any."""
        found = names.keys() & self.settings.keys()
        for name in found:
            self.settings.setdefault(names[name], self.settings.pop(name))
        return bool(found)

    def rename_tensors(self, pattern: str, replacement: str) -> bool:
        """Returns whether it had any. One that the file holds under both names keeps them, and is refused."""
        renamed = False
        for name in list(self.tensors):
            if (new := re.sub(pattern, replacement, name)) not in self.tensors:
                self.tensors[new], renamed = replace(self.tensors.pop(name), name=new), True
        return renamed

    def name_pre_tokenizer(self, name: str) -> None:
        """Ollama's converter writes `default` for one that it doesn't recognize."""
        if self.others.get(_TOKENIZER + "pre") in (None, "", "default"):
            self.others[_TOKENIZER + "pre"] = name


def _gemma3(model: _Model) -> None:
    names = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
    if not (model.keep_only_text() | model.rename_settings(names)):
        return
    supplied: dict[str, Value] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if model.settings.get("block_count") in _STRETCHED_GEMMA3_LAYERS:
        supplied["rope.scaling.factor"] = 8.0
    elif model.settings.get("block_count") == _GEMMA3_1B_LAYERS:
        model.settings.pop("final_logit_softcapping", None)  # Gemma 2's, written by mistake
    model.settings = supplied | model.settings
    model.others.setdefault(_TOKENIZER + "add_space_prefix", False)
    model.others.setdefault(_TEMPLATE, _GEMMA3_TEMPLATE)
    if embedding := model.tensors.get("token_embd.weight"):  # which has no row for the image token
        for key in (_TOKENIZER + name for name in ("tokens", "scores", "token_type")):
            if isinstance(array := model.others.get(key), Array) and array.count > embedding.rows:
                model.others[key] = shortened(array, embedding.rows, model.read)
        check_vocabulary(model.others)


def _gemma4(model: _Model) -> None:
    is_ollamas = model.keep_only_text()
    model.rename_tensors(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")
    if model.others.get(_TOKENIZER + "model") == "llama" and _TOKENIZER + "merges" in model.others:
        model.others[_TOKENIZER + "model"] = "gemma4"  # its scores are only the tokens' numbers
        is_ollamas = True
    if is_ollamas:
        is_small = bool(model.settings.get("embedding_length_per_layer_input"))
        model.others.setdefault(_TEMPLATE, _GEMMA4_TEMPLATE + ("" if is_small else _GEMMA4_NO_THOUGHT))


def _qwen35(model: _Model) -> None:
    if model.keep_only_text() | model.rename_tensors(r"\.ssm_dt$", ".ssm_dt.bias"):
        model.others.setdefault(_TEMPLATE, _QWEN35_TEMPLATE)


def _mistral3(model: _Model) -> None:
    names = {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    }
    if not (model.keep_only_text() | model.rename_settings(names)):
        return
    for name in ("rope.scaling.type", "rope.scaling.original_context_length"):
        if model.settings.get(name) in (0, "", "default"):  # it has no scaling
            del model.settings[name]
    model.name_pre_tokenizer("tekken")
    model.others.setdefault(_TEMPLATE, _MISTRAL_TEMPLATE)


def _lfm2(model: _Model) -> None:
    if model.rename_tensors(r"^output_norm\.", "token_embd_norm."):
        model.name_pre_tokenizer("lfm2")
        if gate := model.tensors.get("blk.0.ffn_gate.weight"):  # the key has the width before its adjustment
            model.settings["feed_forward_length"] = gate.rows


def _llama(model: _Model) -> None:
    tokens, bos = (model.others.get(_TOKENIZER + name) for name in ("tokens", "bos_token_id"))
    if isinstance(tokens, Array) and (tokens.count, bos) == (_LLAMA3_TOKENS, _LLAMA3_BOS):
        model.name_pre_tokenizer("llama-bpe")


_CORRECTIONS: dict[Value | None, Callable[[_Model], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "mistral3": _mistral3,
    "lfm2": _lfm2,
    "llama": _llama,
}


def in_usual_form(header: Header, read: Callable[[int, int], bytes]) -> Header:
    """Any other file stays as it is."""
    architecture = header.metadata.get("general.architecture")
    if not (correct := _CORRECTIONS.get(architecture)):
        return header
    correct(model := _Model(header, read))
    settings = {f"{architecture}.{name}": value for name, value in model.settings.items()}
    return Header(model.others | settings, model.tensors)
