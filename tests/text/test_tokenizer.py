import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from nexamux.errors import ModelError, RequestError
from nexamux.text.tokenizer import MAX_WORD_CHARACTERS, Tokenizer, check_tokenizer, load_tokenizer
from nexamux.text.vocabulary import Kind
from nexamux.text.words import SPLIT_RULES
from tests.text.vocabularies import (
    ADDED,
    BPE_IDS,
    BPE_TOKENS,
    CONTROL,
    NORMAL,
    UNMERGED_WORD,
    UNUSED,
    bpe_keys,
    gemma4_keys,
    in_letters,
    random_texts,
    reference_bpe,
    reference_spm,
    reference_words,
    spm_keys,
    with_tokens,
)

PRES = ["gpt-2", "olmo", "smollm", "llama-bpe", "lfm2", "dbrx", "qwen2", "qwen35"]
BOS, IM_END, EOT = BPE_IDS["<|begin|>"], BPE_IDS["<|im_end|>"], BPE_IDS["<|eot_id|>"]


@pytest.mark.parametrize("pre", PRES)
def test_bpe_matches_the_reference(vocabulary_file, pre):
    tokenizer = load_tokenizer(vocabulary_file(bpe_keys(pre) | {"add_bos_token": False}))
    for text in [*random_texts(400), UNMERGED_WORD, "a" * 41]:
        assert list(SPLIT_RULES[pre][0].words(text)) == reference_words(text, pre)
        assert tokenizer.encode(text) == reference_bpe(text, pre)
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("spans_words", [False, True])
def test_sentencepiece_matches_the_reference(vocabulary_file, spans_words):
    keys = spm_keys(spans_words)
    tokenizer = load_tokenizer(vocabulary_file(keys))
    for text in random_texts(400):
        tokens = tokenizer.encode(text)
        assert tokens == [1, *reference_spm(text, keys)]
        assert tokenizer.decode(tokens[1:]) == text


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("tekken", "get|Name| HTTPServer|'s| |1|2| -/\n/|日本"),
        ("gpt-4o", "get|Name| HTTPServer's| |123|4| -/\n/|日本"),
        ("falcon3", "getName| |'(|s| |1|2|\n | x|  |.|y"),
        ("falcon_e", "get|Name| |'(|s| |1|2|\n| | x|  |.|y"),
    ],
)
def test_words_are_cut_by_case_and_punctuation_where_the_family_does(pre, words):
    assert "|".join(SPLIT_RULES[pre][0].words(words.replace("|", ""))) == words


@pytest.mark.parametrize(
    ("pre", "trained", "words"),
    [
        ("falcon_e", "\tx", ["a", "\n", " ", " b", "  ", "("]),
        ("falcon_e", "aB", ["a", "\n", " ", " b", "  ", "("]),
        ("falcon_e", " (", ["a", "\n", " ", " b", " ", " ("]),
        ("falcon3", "aB", ["a", "\n", " ", " b", "  ", "("]),
        ("falcon3", " (", ["a", "\n", " ", " b", " ", " ("]),
    ],
)
def test_a_falcon_vocabulary_gets_the_rule_that_could_have_made_its_tokens(
    vocabulary_file, pre, trained, words
):
    pairs = [in_letters(pair) for pair in (trained, "  ", " b")]
    tokens = [*BPE_TOKENS[:256], *pairs]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": [" ".join(pair) for pair in pairs]}
    tokenizer = load_tokenizer(vocabulary_file(keys))
    assert [tokenizer.decode([token]) for token in tokenizer.encode("".join(words))] == words
    assert len(tokenizer.encode(trained)) == 1


def test_a_falcon_vocabulary_that_no_reading_could_have_made_is_refused(vocabulary_file):
    pairs = [f"{letter}1" for letter in "abc"]
    keys = {"model": "gpt2", "pre": "falcon3", "tokens": [*BPE_TOKENS[:256], *pairs]}
    with pytest.raises(ModelError, match="for Falcon: the nearest cuts 3 of"):
        load_tokenizer(vocabulary_file(keys | {"merges": [" ".join(pair) for pair in pairs]}))


def test_gemma_4s_bytes_are_bytes_even_where_the_file_calls_them_ordinary(vocabulary_file):
    keys = gemma4_keys()
    keys["token_type"] = [NORMAL if kind == Kind.BYTE else kind for kind in keys["token_type"]]
    tokenizer = load_tokenizer(vocabulary_file(keys))
    assert tokenizer.decode(tokenizer.encode_part("🦉")) == "🦉"


def test_gemma_4_merges_by_its_list_and_always_has_bos(vocabulary_file):
    keys = gemma4_keys() | {"add_bos_token": False}
    tokenizer = load_tokenizer(vocabulary_file(keys))
    for text in random_texts(300):
        assert tokenizer.encode(text) == [1, *reference_spm(text, keys)]
        assert tokenizer.decode(tokenizer.encode(text)[1:]) == text


def test_one_token_that_spans_words_does_not_make_all_text_one_word(vocabulary_file):
    """As in Gemma's vocabulary. A long word would be merged in parts, with wrong tokens at the seams."""
    keys = with_tokens(spm_keys(), {">▁": NORMAL})
    keys |= {"tokens": [f"x{n}" if "\n" in token else token for n, token in enumerate(keys["tokens"])]}
    tokenizer = load_tokenizer(vocabulary_file(keys | {"add_space_prefix": False}))
    for unit in (" the> 1", "then\n"):
        tokens, count = tokenizer.encode_part(unit), MAX_WORD_CHARACTERS // 2
        assert tokenizer.encode_part(unit * count) == tokens * count


def test_gemmas_html_is_text_and_its_turns_are_not(vocabulary_file):
    kinds = {"<eos>": CONTROL, "<start_of_turn>": NORMAL, "<end_of_turn>": ADDED, "<turn|>": ADDED}
    keys = with_tokens(spm_keys(), kinds | {'<|"|>': ADDED, "<div>": ADDED, "   ": ADDED})
    keys["token_type"][2] = ADDED  # </s>
    eos, start, end, turn, quote, div, spaces = range(len(keys["tokens"]) - 7, len(keys["tokens"]))
    tokenizer = load_tokenizer(vocabulary_file(keys | {"eos_token_id": eos, "add_space_prefix": False}))
    assert tokenizer.stop_tokens == {eos, end, turn}
    assert {start, end, turn, quote} <= set(tokenizer.controls.tokens.values())
    assert tokenizer.encode_part(tokenizer.as_data("<div>   </s>")) == [div, spaces, 2]


@pytest.mark.parametrize(
    ("architecture", "expected"), [("phi3", "<s> \n a<|end|> b<|end|></s>"), ("llama", None)]
)
def test_phi_3s_tokens_swallow_the_white_space_after_them(vocabulary_file, architecture, expected):
    keys = with_tokens(spm_keys(), {"<|end|>": ADDED})
    tokenizer = load_tokenizer(vocabulary_file(keys, architecture=architecture))
    decoded = tokenizer.decode(tokenizer.encode("<s>\n a<|end|>\n\u00a0b<|end|>\n</s>"))
    assert decoded == (expected or "<s> \n a<|end|> \n\u00a0b<|end|> \n</s>")
    assert tokenizer.size - 1 in tokenizer.stop_tokens


def test_suppressed_tokens_are_those_listed_that_exist(vocabulary_file, bpe):
    tokenizer = load_tokenizer(vocabulary_file(bpe_keys() | {"suppress_tokens": [7, -1, 9999]}))
    assert (tokenizer.suppressed, bpe.suppressed) == ({7}, set())


def test_sentencepiece_puts_a_space_before_each_text_unless_told_not_to(vocabulary_file, spm):
    plain = load_tokenizer(vocabulary_file(spm_keys() | {"add_space_prefix": False}))
    assert spm.decode(spm.encode("the</s>then")) == "<s> the</s> then"
    assert plain.decode(plain.encode("the</s>then")) == "<s>the</s>then"


def test_sentencepiece_without_byte_tokens_gives_unknown(vocabulary_file):
    keys = spm_keys()
    keys["token_type"][3:259] = [UNUSED] * 256
    assert load_tokenizer(vocabulary_file(keys)).encode("🙂")[-1] == 0


def test_a_byte_with_no_token_is_dropped_before_merging(vocabulary_file):
    keys = bpe_keys()
    keys["tokens"][4] = "filler"
    tokenizer = load_tokenizer(vocabulary_file(keys))
    assert tokenizer.encode("!\x04?") == [BPE_IDS["!?"]]


def test_merges_never_make_a_control_token(vocabulary_file):
    keys = bpe_keys()
    keys["token_type"][BPE_IDS["ĠĠ"]] = CONTROL
    assert load_tokenizer(vocabulary_file(keys)).encode("  ") == [32, 32]


def test_spelled_tokens_are_matched_longest_first(bpe):
    expected = [ord("<"), IM_END, BPE_IDS["<think>>"], BPE_IDS["<think>"], ord("x")]
    assert bpe.encode("<<|im_end|><think>><think>x") == expected


@pytest.mark.parametrize(
    ("pre", "flag", "adds"),
    [("qwen2", None, False), ("qwen2", True, True), ("llama-bpe", None, True), ("lfm2", False, False)],
)
def test_bos_is_added_as_the_file_says_and_never_twice(vocabulary_file, pre, flag, adds):
    tokenizer = load_tokenizer(vocabulary_file(bpe_keys(pre) | {"add_bos_token": flag}))
    assert tokenizer.encode("") == [BOS] * adds
    assert tokenizer.encode("x") == [BOS] * adds + [ord("x")]
    assert tokenizer.encode("<|begin|>x") == [BOS, ord("x")]


def test_stop_tokens_are_the_declared_and_the_well_known(vocabulary_file, spm):
    keys = bpe_keys() | {"eom_token_id": 10}
    keys["tokens"][BPE_IDS[UNMERGED_WORD]] = "</s>"
    keys["token_type"][EOT] = NORMAL
    tokenizer = load_tokenizer(vocabulary_file(keys))
    assert tokenizer.stop_tokens == {IM_END, EOT, 10}
    assert tokenizer.encode("<|eot_id|>") == [EOT]
    assert spm.stop_tokens == {2}


def test_token_bytes(bpe, spm):
    assert [bpe.token_bytes(byte) for byte in range(256)] == [bytes([byte]) for byte in range(256)]
    assert bpe.token_bytes(IM_END) == b"<|im_end|>"
    assert spm.token_bytes(3 + 0xF0) == b"\xf0"


@pytest.mark.parametrize("token", [-1, len(BPE_TOKENS)])
def test_decoding_an_unknown_id_is_refused(bpe, token):
    with pytest.raises(RequestError, match=f"Token {token} is outside"):
        bpe.decode([5, token])


def test_lone_surrogates_are_replaced(bpe):
    assert bpe.decode(bpe.encode("a\ud83db\udc3c")) == "a\ufffdb\ufffd"


def test_a_huge_word_loses_nothing(bpe):
    text = "ab" * MAX_WORD_CHARACTERS + "é"
    assert bpe.decode(bpe.encode(text)) == text


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (bpe_keys() | {"model": "t5"}, "'t5' is not supported"),
        (bpe_keys() | {"model": None}, "ggml.model' is missing"),
        (bpe_keys("viking"), "'viking' is not supported"),
        (gemma4_keys() | {"merges": None}, "ggml.merges' is missing"),
        (bpe_keys(None), "ggml.pre' is missing"),
        (bpe_keys() | {"tokens": None}, "ggml.tokens' is missing"),
        (bpe_keys() | {"merges": None}, "ggml.merges' is missing"),
        (spm_keys() | {"scores": None}, "ggml.scores' is missing"),
        (spm_keys() | {"scores": [0.0]}, "scores has 1 entries"),
        (bpe_keys() | {"eos_token_id": 9999}, "9999"),
        (bpe_keys() | {"eos_token_id": "two"}, "should be an integer"),
        (bpe_keys() | {"bos_token_id": None, "add_bos_token": True}, "bos_token_id is missing"),
    ],
)
def test_a_bad_header_is_refused_with_its_cause(vocabulary_file, keys, cause):
    with pytest.raises(ModelError, match=cause):
        check_tokenizer(vocabulary_file(keys))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"token_type": [257] * len(BPE_TOKENS)}, "unknown type 257"),
        ({"merges": [1, 2]}, "should hold strings"),
    ],
)
def test_broken_arrays_are_refused_on_loading(vocabulary_file, change, cause):
    with pytest.raises(ModelError, match=cause):
        load_tokenizer(vocabulary_file(bpe_keys() | change))


def test_checking_reads_nothing_but_the_header(vocabulary_file):
    file = vocabulary_file(bpe_keys())
    file.close()
    assert check_tokenizer(file) == len(BPE_TOKENS)


def test_only_files_with_the_same_vocabulary_share_a_tokenizer(vocabulary_file):
    keys = bpe_keys() | {"eos_token_id": 7}
    same = [vocabulary_file(keys, template=f"template {i}") for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        [shared] = set(pool.map(load_tokenizer, same))
    for change in ({"pre": "gpt-2"}, {"merges": keys["merges"][::-1]}, {"eos_token_id": 8}):
        assert load_tokenizer(vocabulary_file(keys | change)) is not shared


def test_a_second_load_does_not_read_the_file(vocabulary_file):
    file = vocabulary_file(bpe_keys())
    tokenizer = load_tokenizer(file)
    file.close()
    assert load_tokenizer(file) is tokenizer


def test_a_vocabulary_overwritten_since_opening_is_refused(vocabulary_file):
    file = vocabulary_file(bpe_keys())
    file.path.write_bytes(file.path.read_bytes().replace(b"<think>", b"<thonk>") + b"more")
    with pytest.raises(ModelError, match="changed"):
        load_tokenizer(file)


def test_an_ordinary_token_and_its_merge_keep_under_fifty_bytes(vocabulary_file):
    def kept_bytes(count):
        tokens, merges = [f"t{i}" for i in range(count)], [f"t {i}" for i in range(count)]
        file = vocabulary_file({"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": merges})
        tracemalloc.start()
        try:
            tokenizer = Tokenizer(file)
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert tokenizer.size == count
        return kept

    kept_bytes(10)  # the first load imports modules
    assert kept_bytes(10_010) - kept_bytes(10) < 50 * 10_000
