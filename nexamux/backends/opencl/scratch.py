"""How one program uses the scratch buffer, and the description of a step that opens it."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.device import Step
from nexamux.backends.opencl.arena import Pages
from nexamux.backends.opencl.budget import Budget
from nexamux.backends.opencl.tiles import blocks_of
from nexamux.backends.program import KV_BLOCK_TOKENS, Linear, Program
from nexamux.sizes import divide_up, round_up

MOST_TOKENS = 512
MOST_OUTPUTS = 64

_ALIGNMENT = 128
_STEP_WORDS = 4  # Step and Token, in common.cl
_TOKEN_WORDS = 4
_SUMMARY_BYTES = 8  # Summary, in linear.cl


class ScratchLayout:
    """Offsets in bytes. If `step_tokens` is 0, not even one token fits and they mean nothing."""

    def __init__(self, program: Program, budget: Budget, weight_pages: int) -> None:
        self._program = program
        self._token_words = _TOKEN_WORDS + 2 * len(program.rope.frequencies)
        input_bytes, summary_bytes = _input_row_bytes(program)
        # Runs may share blocks, so each can name every page there is.
        kv_table_bytes = 4 * budget.pages

        per_token = 4 * self._token_words + input_bytes + summary_bytes
        per_token += sum(4 * buffer.width for buffer in program.buffers if not buffer.per_output)
        per_output = kv_table_bytes + sum(4 * buffer.width for buffer in program.buffers if buffer.per_output)
        fixed = 4 * _STEP_WORDS + 4 * weight_pages + _ALIGNMENT * (len(program.buffers) + 4)
        room = budget.scratch_bytes - fixed
        outputs = min(max((room - per_token) // 3 // max(per_output, 1), 1), MOST_OUTPUTS)
        self.step_tokens = min(max((room - outputs * per_output) // per_token, 0), MOST_TOKENS)
        self.step_outputs = min(outputs, self.step_tokens)

        self._end = 0
        self._take(4 * (_STEP_WORDS + self.step_tokens * self._token_words) + outputs * kv_table_bytes)
        self.weight_table = self._take(4 * weight_pages)
        self.input_values = self._take(self.step_tokens * input_bytes)
        self.input_summaries = self._take(self.step_tokens * summary_bytes)
        self.buffers = {
            buffer: self._take(4 * buffer.width * (outputs if buffer.per_output else self.step_tokens))
            for buffer in program.buffers
        }

    def describe(self, step: Step, kv_blocks: Mapping[int, Pages]) -> NDArray[np.uint32]:
        """A Step, a Token for each row, then the page table of each run's KV."""
        positions, output_rows = step.positions, step.output_rows
        generated = sum(run.count for run in step.runs if run.generated)
        header = np.array([generated, len(positions), len(output_rows), 4 * self._token_words], np.uint32)
        tokens = np.zeros((len(positions), self._token_words), np.uint32)
        tokens[:, 0] = positions
        tokens[: len(output_rows), 2] = output_rows
        tokens[:, _TOKEN_WORDS:] = (
            self._program.rope.table(positions).reshape(len(positions), -1).view(np.uint32)
        )

        tables: list[Pages] = []
        row, words = 0, header.size + tokens.size
        for run in step.runs:
            tokens[row : row + run.count, 1] = 4 * words
            row += run.count
            for block in run.kv_blocks[: divide_up(run.position + run.count, KV_BLOCK_TOKENS)]:
                tables.append(kv_blocks[block])
                words += len(tables[-1])
        return np.concatenate([header, tokens.ravel(), *tables])

    def _take(self, nbytes: int) -> int:
        start = self._end
        self._end += round_up(nbytes, _ALIGNMENT)
        return start


def _input_row_bytes(program: Program) -> tuple[int, int]:
    """The most that `prepare` writes for a row: values, and summaries."""
    linears = (op for unit in program.units for op in unit.ops if isinstance(op, Linear))
    values = summaries = 0
    for kind, columns in {(p.matrix.type, p.matrix.columns) for op in linears for p in op.projections}:
        blocks = blocks_of(kind)
        if blocks.quantized:
            values = max(values, columns)
            summaries = max(summaries, _SUMMARY_BYTES * blocks.groups(columns))
        else:
            values = max(values, 4 * round_up(columns, blocks.columns))
    return values, summaries
