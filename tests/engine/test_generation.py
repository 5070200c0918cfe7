"""What a generation asks of the device, and that it needs no more."""

import numpy as np
import pytest

from nexamux.backends.select import open_device
from nexamux.engine.engine import Engine
from nexamux.engine.generation import Generation
from nexamux.engine.request import Request, Sampling
from nexamux.text.constraint import compile_constraint
from nexamux.text.layout import Layout
from nexamux.text.tokenizer import load_tokenizer
from tests.model_files import write_tiny_model

GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("models") / "tiny.gguf")
    with Engine(open_device("cpu", 64 << 20, 1), [path]) as engine:
        yield engine.catalog.find("tiny")


def generation(model, **options):
    return Generation(model, Request([1, 2], **options), lambda event: None, speculate=True)


def test_scores_and_grammars_need_whole_rows(model):
    tokenizer = load_tokenizer(model.file)
    constraint = compile_constraint(tokenizer, Layout(tokenizer, schema={}), "format")
    assert generation(model, sampling=GREEDY).candidates == 1
    assert generation(model, sampling=GREEDY, top_logprobs=0).candidates == 0
    assert generation(model, sampling=GREEDY, constraint=constraint).candidates == 0


def test_requests_came_together_only_if_their_call_is_the_same_object(model):
    calls = [[1], [1]]
    assert len({generation(model, call=call).call for call in calls * 2}) == 2


def test_candidates_keep_up_with_a_penalty_that_spreads(model):
    """The same row comes every time, so each token is the best that hasn't been used."""
    logits = np.linspace(1, 0, model.vocabulary, dtype=np.float32)
    reply = generation(model, sampling=Sampling(temperature=0, presence_penalty=2))
    for count in [2] + [1] * 49:
        reply.advance(count, np.where(np.arange(len(logits)) < reply.candidates, logits, -np.inf)[None])
    assert reply.tokens[2:] == list(range(50))


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(seed=0, logit_bias={65: 100})])
def test_a_token_that_the_file_suppresses_is_never_sampled(tmp_path, sampling):
    path = write_tiny_model(tmp_path / "tiny.gguf", metadata={"tokenizer.ggml.suppress_tokens": [65]})
    with Engine(open_device("cpu", 64 << 20, 1), [path]) as engine:
        reply = generation(model := engine.catalog.find("tiny"), sampling=sampling)
    logits = np.zeros((1, model.vocabulary), np.float32)
    logits[0, 65:67] = 60, 50
    reply.advance(2, logits)
    assert (reply.tokens[2], reply.candidates) == (66, 0 if sampling.temperature else 2)
