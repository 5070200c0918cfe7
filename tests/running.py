"""Runs models without a daemon."""

from contextlib import closing
from queue import SimpleQueue

import numpy as np

from nexamux.backends.cpu.embedding import Embedding
from nexamux.backends.device import Step
from nexamux.backends.select import open_device
from nexamux.engine.request import Failed, Finished, Request, Token
from nexamux.engine.runs import prepare
from nexamux.engine.scheduler import Progress, Work
from nexamux.memory.memory import Memory
from nexamux.memory.spread import Spread
from nexamux.models import load_model
from nexamux.weights.file import ModelFile


def model_logits(path, tokens, backend="cpu", generated_from=None):
    with closing(open_device(backend, 1 << 30, None)) as device:
        return device_logits(device, path, tokens, generated_from)


def device_logits(device, path, tokens, generated_from=None):
    """Logits everywhere. Those from `generated_from` on (by default the last quarter) are decoded."""
    tokens = [int(token) for token in tokens]
    generated_from = len(tokens) - len(tokens) // 4 if generated_from is None else generated_from
    file = ModelFile(path)
    network = load_model(file)
    embedding = Embedding(file, network.embedding)
    memory = Memory([device])
    memory.select(model := Spread(path.stem, memory, network.program, file), busy=())
    sequence = Progress(tokens, generated_from, model=model, first_output=0)
    memory.kv.admit(model, sequence, 0)
    [pager] = memory.pagers
    most = min(model.step_outputs, model.step_tokens)
    rows, start = [], 0
    while start < len(tokens):
        generated = start >= generated_from
        count = min(most, (len(tokens) if generated else generated_from) - start)
        [runs] = prepare(memory.kv, [Work(sequence, count, count, generated)])
        rows.append(pager.run(Step(runs, embedding.rows(tokens[start : start + count]))).copy())
        sequence.computed = start = start + count
        memory.kv.share(sequence)
    memory.kv.release(sequence)
    memory.forget(model, "done")
    return np.concatenate(rows)


class Reply:
    """A request submitted to an engine."""

    def __init__(self, engine, name, prompt, **options):
        self.events = SimpleQueue()
        self.generation = engine.submit(
            engine.catalog.find(name), Request(prompt, **options), self.events.put
        )
        self.seen = []

    def next_event(self):
        self.seen.append(self.events.get(timeout=120))
        return self.seen[-1]

    def tokens(self):
        """Waits for the end, and raises the error if it failed."""
        while not (self.seen and isinstance(self.seen[-1], Finished | Failed)):
            self.next_event()
        if isinstance(self.seen[-1], Failed):
            raise self.seen[-1].error
        return [event.id for event in self.seen if isinstance(event, Token)]
