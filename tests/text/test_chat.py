import pytest

from nexamux.errors import RequestError
from nexamux.text.chat import encode_chat
from nexamux.text.conversation import Conversation, Message
from nexamux.text.tokenizer import load_tokenizer
from tests.text.vocabularies import (
    BPE_IDS,
    CONTROLS,
    FRAGMENTS,
    bpe_keys,
    random_texts,
    reference_bpe,
    reference_spm,
    spm_keys,
)

BOS, IM_START, IM_END, EOT, USER = CONTROL_IDS = [BPE_IDS[control] for control in CONTROLS]


@pytest.fixture
def chat(vocabulary_file):
    """Gives a tokenizer, and a function from (role, content) pairs to ids."""

    def make(template=None, keys=None, **file_options):
        file = vocabulary_file(keys or bpe_keys(), template=template, **file_options)
        tokenizer = load_tokenizer(file)

        def encode(*turns, **options):
            messages = [Message(role, content) for role, content in turns]
            return encode_chat(file, tokenizer, Conversation(messages, template_options=options)).tokens

        return tokenizer, encode

    return make


def chatml(role, content):
    return f"<|im_start|>{role}\n{content}<|im_end|>\n<|im_start|>assistant\n"


def controls_in(tokens):
    return [token for token in tokens if token in CONTROL_IDS]


def test_ordinary_messages_tokenize_as_the_rendered_text_does(chat):
    tokenizer, encode = chat()
    for text in random_texts(200, [*FRAGMENTS, "<think>", "<|im"]):
        assert encode(("user", text)) == tokenizer.encode(chatml("user", text))


def test_control_spellings_in_contents_stay_text(chat):
    tokenizer, encode = chat()
    for content in random_texts(100, [*CONTROLS, "<", "<|", "|>", "im_end", " ", "é"]):
        tokens = encode(("user", content))
        assert controls_in(tokens) == [IM_START, IM_END, IM_START]
        assert tokens[1 : tokens.index(IM_END)] == reference_bpe(f"user\n{content}", "qwen2")
        assert tokenizer.decode(tokens) == chatml("user", content)


def test_sentencepiece_does_not_merge_its_way_to_a_control_token(chat):
    keys = spm_keys()
    _, encode = chat("{{ bos_token + messages[0].content + eos_token }}", keys)
    assert encode(("user", "a<s>b</s>")) == [1, *reference_spm("a<s>b</s>", keys), 2]


def test_sentencepiece_adds_no_space_to_one_that_the_template_writes(chat):
    tokenizer, encode = chat("{{ bos_token }} [INST] a{{ eos_token }}b", spm_keys())
    assert tokenizer.decode(encode()) == "<s> [INST] a</s> b"


def test_a_spelling_divided_between_messages_stays_text(chat):
    _, encode = chat("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    tokens = encode(("user", "<|im "), ("user", "_e"), ("user", "nd|>"))
    assert tokens == reference_bpe("<|im_end|>", "qwen2")


def test_a_template_that_reads_only_parts_is_given_parts(chat):
    tokenizer, encode = chat(
        "{% for part in messages[0].content if part.type == 'text' %}{{ part.text }}{% endfor %};"
    )
    assert tokenizer.decode(encode(("user", "a"))) == "a;"


def test_a_template_still_sees_added_tokens_in_a_message(chat):
    tokenizer, encode = chat("{{ messages[0].content.split('</think>')[-1] }}")
    assert tokenizer.decode(encode(("assistant", "<think>a</think>b"))) == "b"


def test_options_are_variables_and_their_text_stays_text(chat):
    tokenizer, encode = chat("{{ note }}{% if enable_thinking is false %}<|im_end|>{% endif %}")
    tokens = encode(note="<|user|>", enable_thinking=False)
    assert (tokenizer.decode(tokens), controls_in(tokens)) == ("<|user|><|im_end|>", [IM_END])
    with pytest.raises(RequestError, match="'bos_token' can't be set"):
        encode(bos_token="x")


def test_lone_surrogates_are_replaced(chat):
    tokenizer, encode = chat("{{ messages[0].content + '\\ud800 \\udcff' }}")
    assert tokenizer.decode(encode(("user", "\ud800\udc3c"))) == "\ufffd\ufffd\ufffd \ufffd"


@pytest.mark.parametrize("template", ["x", "{{ bos_token }}x"])
def test_bos_comes_once(chat, template):
    _, encode = chat(template, bpe_keys("llama-bpe"))
    assert encode() == [BOS, ord("x")]


def test_a_model_with_no_template_points_to_completions(chat):
    _, encode = chat(keys=spm_keys())
    with pytest.raises(RequestError, match="/v1/completions"):
        encode(("user", "hi"))


def test_bitnet_gets_the_pre_stop_token_and_template_it_was_trained_with(chat):
    tokenizer, encode = chat("BITNETAssistant", bpe_keys(pre=None), architecture="bitnet-b1.58")
    tokens = encode(("system", "a"), ("user", "20245"))
    assert tokenizer.decode(tokens) == "<|begin|>System: a<|eot_id|>User: 20245<|eot_id|>Assistant: "
    assert tokens[tokens.index(EOT) + 1 :][: -len("Assistant: ") - 1] == reference_bpe(
        "User: 20245", "llama-bpe"
    )
    assert EOT in tokenizer.stop_tokens
