import pytest


def complete(client, prompt, **options):
    options = {"model": "tiny", "temperature": 0, "max_tokens": 12} | options
    return client.completions.create(prompt=prompt, extra_body={"ignore_eos": True}, **options)


def texts(reply):
    return [choice.text for choice in reply.choices]


def test_text_and_its_token_ids_give_the_same_reply(client):
    reply = complete(client, "123")
    type(reply).model_validate(reply.to_dict())
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 12)
    assert texts(complete(client, list(b"123"))) == texts(reply)


@pytest.mark.parametrize("prompts", [["123", "45"], [list(b"123"), list(b"45")]])
def test_choices_are_ordered_by_prompt_then_by_draw(client, prompts):
    [first], [second] = (texts(complete(client, prompt)) for prompt in ("123", "45"))
    reply = complete(client, prompts, n=2, echo=True)
    assert texts(reply) == ["123" + first] * 2 + ["45" + second] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 4 * 12)


def test_echo_scores_the_prompt_as_generation_would(client):
    generated = complete(client, "1234", max_tokens=1, logprobs=2, logit_bias={ord("5"): 100}).choices[0]
    echoed = complete(client, "12345", max_tokens=0, logprobs=2, echo=True).choices[0]
    assert (echoed.text, echoed.finish_reason) == ("12345", "length")
    assert echoed.logprobs.tokens == list("12345")
    assert echoed.logprobs.token_logprobs[0] is None and echoed.logprobs.top_logprobs[0] is None
    assert echoed.logprobs.token_logprobs[-1] == pytest.approx(generated.logprobs.token_logprobs[0], abs=1e-4)
    assert echoed.logprobs.top_logprobs[-1] == pytest.approx(generated.logprobs.top_logprobs[0], abs=1e-4)
    assert "5" in echoed.logprobs.top_logprobs[-1]


def test_a_prompt_of_one_token_can_be_echoed_with_scores(client):
    logprobs = complete(client, "1", max_tokens=0, logprobs=0, echo=True).choices[0].logprobs
    assert (logprobs.tokens, logprobs.token_logprobs) == (["1"], [None])


def test_offsets_count_characters(client):
    choice = complete(client, "1é2", max_tokens=2, logprobs=0, echo=True, logit_bias={ord("3"): 100}).choices[
        0
    ]
    assert choice.text == "1é233"
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 3, 4]


def test_a_stream_equals_the_whole_reply_scores_included(client):
    options = {"prompt": "0123456789" * 8, "echo": True, "logprobs": 1, "max_tokens": 60}
    [whole] = complete(client, **options).choices
    pieces = [chunk.choices[0] for chunk in complete(client, stream=True, **options)]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert pieces[-1].finish_reason == "length"
    for column in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        streamed = [value for piece in pieces for value in getattr(piece.logprobs, column)]
        assert streamed == getattr(whole.logprobs, column)
