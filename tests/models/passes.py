"""A file's logits from a device alone, in steps of a chosen size."""

from contextlib import closing

import numpy as np

from nexamux.backends.cpu.embedding import Embedding
from nexamux.models import load_model
from nexamux.weights.file import ModelFile
from tests.backends.programs import Part, loaded

# Enough to pass every tiny window by more than a KV block.
TOKENS = np.random.default_rng(0).integers(0, 384, 100).tolist()
_PROMPT_TOKENS = 90


def stepped_logits(device, path, tokens=TOKENS, chunk=7):
    with closing(ModelFile(path)) as file:
        network = load_model(file)
        embedding, rows = Embedding(file, network.embedding), []
        program = network.program
        experts = [unit for layer in range(program.layers) for unit in program.expert_units(layer)]
        with loaded(device, program, file) as model:
            for unit in experts:
                model.runner.page_in(unit)
            chunk = min(chunk, model.costs.step_outputs)
            for generated, some in enumerate((tokens[:_PROMPT_TOKENS], tokens[_PROMPT_TOKENS:])):
                for start in range(0, len(some), chunk):
                    rows.append(
                        model.step(Part(0, embedding.rows(some[start : start + chunk]), generated > 0))
                    )
            for unit in experts:
                model.runner.evict(unit)
        return np.concatenate(rows)


def gap(expected, found, routed=False):
    """The largest difference, as a share of the largest logit.

    Rounding may rightly change a close choice of experts, so a `routed` model's worst tenth doesn't count.
    """
    by_token = np.abs(found - expected).max(axis=1) / np.abs(expected).max()
    return np.quantile(by_token, 0.9 if routed else 1)
