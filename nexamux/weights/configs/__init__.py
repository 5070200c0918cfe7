"""The architectures that can be converted. Each has a type for its config.json, which gives a blueprint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import msgspec

from nexamux.errors import ModelError
from nexamux.weights.bert import read_bert_config
from nexamux.weights.configs.blueprint import Blueprint
from nexamux.weights.configs.config import checked_head_size
from nexamux.weights.configs.gemma3 import Gemma3
from nexamux.weights.configs.gemma4 import Gemma4, Gemma4Unified
from nexamux.weights.configs.lfm2 import Lfm2
from nexamux.weights.configs.llama import BitNet, Llama, Mistral, Qwen2, Qwen3
from nexamux.weights.configs.mistral3 import Ministral3
from nexamux.weights.configs.phi3 import Phi3
from nexamux.weights.configs.qwen35 import Qwen35
from nexamux.weights.header import quoted
from nexamux.weights.json_file import parse_as, read_json
from nexamux.weights.sentence_config import read_sentence_config

_DECODERS: dict[str, type[Llama | Ministral3 | Phi3 | Gemma3 | Gemma4 | Lfm2 | Qwen35]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "Ministral3ForCausalLM": Ministral3,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3Model": Qwen3,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5ForConditionalGeneration": Qwen35,
    "BitNetForCausalLM": BitNet,
    "Phi3ForCausalLM": Phi3,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Gemma4UnifiedForCausalLM": Gemma4Unified,
    "Gemma4UnifiedForConditionalGeneration": Gemma4Unified,
    "Lfm2ForCausalLM": Lfm2,
}
# Mistral3ForConditionalGeneration wraps one of several text models.
_IN_MISTRAL3 = {"mistral": "MistralForCausalLM", "ministral3": "Ministral3ForCausalLM"}
_ENCODERS = ("BertModel", "BertForMaskedLM")
# Any other field that is null takes its default.
_NULL_IS_NONE = ("sliding_window", "block_ffn_dim_multiplier", "hidden_size_per_layer_input")
_EXPERT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts", "enable_moe_block")


class Identity(msgspec.Struct):
    architectures: list[str] = []
    quantization_config: dict[str, Any] | None = None
    text_config: dict[str, Any] | None = None  # of a multimodal checkpoint
    tie_word_embeddings: bool | None = None


def read_blueprint(folder: Path) -> Blueprint:
    """Needs no weights."""
    identity = read_json(folder / "config.json", Identity)
    name, config = ", ".join(identity.architectures), read_json(folder / "config.json", dict[str, Any])
    if identity.text_config is not None:
        tied = identity.tie_word_embeddings
        config = identity.text_config | ({} if tied is None else {"tie_word_embeddings": tied})
    config = {field: config[field] for field in config if config[field] is not None or field in _NULL_IS_NONE}
    if name == "Mistral3ForConditionalGeneration":
        inner = str(config.get("model_type", "mistral"))
        name = _IN_MISTRAL3.get(inner, inner)
    _check_supported(name, config, identity.quantization_config or {})
    if name in _ENCODERS:
        shape = read_bert_config(folder)
        checked_head_size(shape.head_size)
        blueprint = Blueprint(shape)
    else:
        blueprint = parse_as(config, _DECODERS[name], "config.json").blueprint()
    shape = blueprint.shape
    if sentences := read_sentence_config(folder):
        if name not in _ENCODERS and (sentences.pooling is not gguf.PoolingType.LAST or sentences.lowercase):
            raise ModelError(
                f"A {shape.arch} model can only embed by its last token, and without lower-casing."
            )
        context = min(shape.context, sentences.longest)
        # It has no use for an output matrix.
        shape = replace(shape, pooling=int(sentences.pooling), context=context, tied=True)
        return replace(blueprint, shape=shape, unused=blueprint.unused | {"output.weight"})
    if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
        raise ModelError("It can't generate text, and has no modules.json to say how it embeds.")
    return blueprint


def _check_supported(name: str, config: dict[str, Any], quantization: dict[str, Any]) -> None:
    method = str(quantization.get("quant_method", "an unnamed method")).upper()
    if method == "BITNET" and quantization.get("quantization_mode") == "online":
        raise ModelError("These are BitNet's weights for training, not yet ternary; pull the packed ones.")
    if quantization and method != "BITNET":
        raise ModelError(
            f"The checkpoint is quantized with {quoted(method)}, which is not supported; "
            "pull the original weights or a GGUF repository."
        )
    if config.get("enable_moe_block") is not False and any(map(config.get, _EXPERT_FIELDS)):
        raise ModelError(
            f"This {quoted(name)} is a mixture of experts, and those can't be converted; "
            "pull a GGUF repository of it."
        )
    if name not in _DECODERS and name not in _ENCODERS:
        known = ", ".join([*_DECODERS, *_ENCODERS])
        raise ModelError(f"The architecture {quoted(name)} can't be converted; these can: {known}.")
