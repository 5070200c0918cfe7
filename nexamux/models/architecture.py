"""An architecture is its layer. What comes before the first and after the last is common to all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from nexamux.backends.ops import Buffer, Evaluate, Linear, Op, Projection, Select, Source
from nexamux.backends.program import Program, Unit
from nexamux.backends.table import Table
from nexamux.models.config import Config, Conventions
from nexamux.models.recorder import Recorder, rows_of
from nexamux.weights.tensor import Tensor

_OUTPUT_ROW_STEP = 64


@dataclass(frozen=True, slots=True)
class Architecture(Conventions):
    layer: Callable[[Recorder, Buffer], Buffer]
    inputs: Callable[[Recorder, Table], Table] = lambda _, embedding: embedding
    output_norm: str = "output_norm"
    plain: bool = False  # see `Settings.check_all_honoured`

    def record_encoder(self, r: Recorder, configs: list[Config]) -> Program:
        """Its result is the hidden row of every token."""
        hidden, layers = Buffer("hidden", r.config.hidden), []
        r.last_writer = len(configs)
        for config in configs:
            r.begin_layer(config)
            self.layer(r, hidden if config.layer else r.layer_norm(hidden, "token_embd_norm", in_layer=False))
            layers.append(r.ops)
        return Program(
            tuple(_layer_units(layers)), len(layers), hidden, hidden, encoder_context=r.config.context
        )

    def record_decoder(
        self, r: Recorder, configs: list[Config], embedding: Table, generates: bool
    ) -> Program:
        """Unless it `generates`, it ends at the last norm, and leaves any output matrix out."""
        hidden, width = Buffer("hidden", embedding.width), embedding.columns
        final = Buffer("final", width, per_output=True)
        logits = Buffer("logits", embedding.rows, per_output=True)
        layers, x = [], hidden.columns(0, width) if embedding.beside else hidden
        for config in configs:
            r.begin_layer(config)
            x = self.layer(r, x)
            layers.append(r.ops)
        r.ops.append(Select(x, r.norm(f"{self.output_norm}.weight", width), final))

        matrix = Tensor(embedding.name, embedding.type, embedding.shape, embedding.offset)
        if "output.weight" in r.tensors:
            matrix = r.tensors.take("output.weight", *embedding.shape)
        head, cap = r.projection("output", matrix, logits), r.settings.number("final_logit_softcapping", 0)
        if not generates:
            r.tensors.skipped.add(matrix.name)
            return Program(tuple(_layer_units(layers)), len(layers), hidden, final)
        source = r.as_read_by(matrix, Source(final))  # any rotation joins the last layer
        units = _layer_units(layers)
        units += _output_units(source, head, max(map(_unit_bytes, units)))
        if cap:
            units[-1] = replace(units[-1], ops=(*units[-1].ops, Evaluate(Source(logits), logits, cap=cap)))
        return Program(tuple(units), len(layers), hidden, logits)


def _layer_units(layers: list[list[Op]]) -> list[Unit]:
    return [Unit(f"layer {index}", tuple(ops)) for index, ops in enumerate(layers)]


def _unit_bytes(unit: Unit) -> int:
    return sum(tensor.nbytes for tensor in unit.tensors())


def _output_units(source: Source, head: Projection, most_bytes: int) -> Iterator[Unit]:
    """Ranges no larger than a layer, so that the output matrix never decides the smallest budget."""
    step = max(1, most_bytes // head.matrix.row_bytes // _OUTPUT_ROW_STEP) * _OUTPUT_ROW_STEP
    for start in range(0, head.matrix.rows, step):
        part = replace(rows_of(head, start, min(step, head.matrix.rows - start)), first_column=start)
        yield Unit(f"output rows from {start}", (Linear(source, (part,)),))
