"""A hand-built layer of experts, and a way to run it with them resident or passing through."""

import numpy as np

from benchmarks.noise import random_matrix_bytes
from nexamux.backends.device import Run, Step
from nexamux.backends.ops import Activation, Buffer, Experts, Linear, Norm, Projection, Select, Source, Stack
from nexamux.weights.tensor import Tensor, TensorType
from tests.backends.numerics import floats, picker
from tests.backends.programs import Part, program_of
from tests.model_files import dequantize


class Mixture:
    """A row of its input is the source, then the logits."""

    def __init__(
        self,
        write,
        rng,
        kind=TensorType.Q8_0,
        width=64,
        ffn=32,
        count=8,
        used=3,
        *,
        down_kind=None,
        activation=Activation.SILU,
        bias=None,
        eps=None,
        scaled=False,
        accumulate=False,
        per_output=False,
    ):
        self.width, self.values, tensors = width, {}, {}
        shapes = {
            "gate": (kind, ffn, width),
            "up": (kind, ffn, width),
            "down": (down_kind or kind, width, ffn),
        }
        for name, (stored, rows, columns) in shapes.items():
            data = random_matrix_bytes(stored, count * rows, columns, rng)
            tensors[name] = stored, (count * rows, columns), data
            self.values[name] = dequantize(stored, data, count * rows, columns).reshape(count, rows, columns)
        self.norm, self.scales = floats(rng.uniform(0.5, 2, width)), floats(rng.uniform(0.5, 2, count))
        self.bias = floats(bias or [0] * count)
        self.file = write(
            **tensors,
            value=picker(slice(width), width + count),
            router=picker(slice(width, None), width + count),
            norm=self.norm,
            scales=self.scales,
            bias=self.bias,
        )
        found = self.file.tensors

        def stack(name):
            stored, rows, columns = shapes[name]
            first = Tensor(name, stored, (rows, columns), found[name].offset)
            return Stack(first, first.nbytes)

        hidden = Buffer("hidden", width + count)
        both, x, logits = (
            Buffer(name, size, per_output)
            for name, size in [("hidden", width + count), ("x", width), ("logits", count)]
        )
        source = Source(x, norm=Norm(found["norm"], eps) if eps else None)
        scales = found["scales"] if scaled else None
        self.op = Experts(source, logits, used, *map(stack, shapes), x, activation, scales, accumulate)
        parting = Projection(found["value"], x), Projection(found["router"], logits, bias=found["bias"])
        ops = [*[Select(hidden, None, both)] * per_output, Linear(Source(both), parting), self.op]
        self.program = program_of(ops, hidden, x)


class Routed:
    """With every expert resident, or else with the chosen ones paged in `group` at a time, in any order."""

    def __init__(self, device, mixture, group=0):
        self._costs = device.costs(mixture.program, device.budget_bytes)
        device.resize_scratch(self._costs.scratch_bytes)
        self._runner = device.open(mixture.program, mixture.file)
        self._units, self._group = mixture.program.expert_units(0), group
        self._resident = [0] if group else [0, *self._units]
        self._rng = np.random.default_rng(group)
        self.routed = None  # how many rows of the last step chose each expert
        for unit in self._resident:
            self._runner.page_in(unit)

    def step(self, *parts):
        runner = self._runner
        runs = [
            Run(0, len(p.hidden), [], p.generated, len(p.hidden) if p.outputs is None else p.outputs)
            for p in parts
        ]
        runner.begin(Step(runs, np.concatenate([part.hidden for part in parts], dtype=np.float32)))
        if not self._group:
            runner.run(0, 1)
            return runner.finish().copy()
        self.routed = runner.route(0).tolist()
        chosen = self._rng.permutation(np.flatnonzero(self.routed)).tolist()
        for first in range(0, len(chosen), self._group):
            experts = chosen[first : first + self._group]
            for expert in experts:
                runner.page_in(self._units[expert])
            runner.run_experts(0, experts)
            for expert in experts:
                runner.evict(self._units[expert])
        runner.mix(0)
        return runner.finish().copy()

    def results(self, hidden, generated=False, chunk=None):
        chunk = chunk or self._costs.step_outputs
        chunks = (hidden[start : start + chunk] for start in range(0, len(hidden), chunk))
        return np.concatenate([self.step(Part(None, rows, generated)) for rows in chunks])

    def close(self):
        for unit in self._resident:
            self._runner.evict(unit)
        self._runner.close()
