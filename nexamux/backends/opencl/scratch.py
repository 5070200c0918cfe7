"""How one program uses the scratch buffer, and the description of a step that opens it."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nexamux.backends.activations import SPAN
from nexamux.backends.device import Run, Step
from nexamux.backends.opencl.arena import Pages
from nexamux.backends.opencl.budget import Budget
from nexamux.backends.opencl.expert_layout import working_rows
from nexamux.backends.opencl.geometry import (
    MOST_OUTPUTS,
    MOST_TOKENS,
    SUMMARY_BYTES,
    chunk_columns,
    input_bytes,
    most_parts,
)
from nexamux.backends.opencl.tiles import blocks_of
from nexamux.backends.ops import Attention, Buffer, Linear, Projection, Rotate, Rotation
from nexamux.backends.program import KV_BLOCK_TOKENS, Program, Store
from nexamux.sizes import divide_up, round_up

_ALIGNMENT = 128
_STEP_WORDS = 6  # Step and Token, in common.cl
_TOKEN_WORDS = 10


def carry_of(p: Projection) -> Buffer:
    """Where `decode` keeps its sums between chunks: the output itself, unless that is to be added to."""
    if p.accumulate and p.matrix.columns > chunk_columns(p.matrix.type):
        return Buffer(f"{p.out.name} so far", p.out.width, per_output=True)
    return p.out


class ScratchLayout:
    """Offsets in bytes. If `step_tokens` is 0, not even one token fits and they mean nothing."""

    def __init__(self, program: Program, budget: Budget, weight_pages: int) -> None:
        self._program = program
        self._token_words = _TOKEN_WORDS + 2 * program.rope_pairs
        self._has_kv, self._has_window, self._has_state = (program.block_bytes(store) > 0 for store in Store)
        ops = program.ops
        projections = [p for op in ops if isinstance(op, Linear) for p in op.projections]
        word_bytes, summary_bytes = _input_row_bytes(projections)
        # Runs may share blocks, so each can name every page there is.
        kv_table_bytes = 4 * budget.pages

        row_bytes = {b: 4 * b.width for b in (*program.buffers, *map(carry_of, projections))}
        row_bytes |= working_rows(program)
        # Attention is over before any logit is written, so its parts can lie under them.
        attentions = [op for op in ops if isinstance(op, Attention)]
        under_logits = program.logits.per_output and all(op.out != program.logits for op in attentions)
        parts = program.logits if under_logits else Buffer("parts", 0, per_output=True)
        row_bytes[parts] = max([4 * parts.width, *map(_parts_bytes, attentions)])
        token_rows = {buffer: nbytes for buffer, nbytes in row_bytes.items() if not buffer.per_output}
        output_rows = {buffer: nbytes for buffer, nbytes in row_bytes.items() if buffer.per_output}

        per_token = 4 * self._token_words + word_bytes + summary_bytes + 4 + sum(token_rows.values())
        per_output = kv_table_bytes + sum(output_rows.values())
        self.signs, first_signs = _packed_signs(program)
        fixed = 4 * _STEP_WORDS + 4 * weight_pages + self.signs.nbytes + _ALIGNMENT * (len(row_bytes) + 6)
        room = budget.scratch_bytes - fixed
        most_tokens, tables = max(MOST_TOKENS, program.encoder_context), budget.tables_bytes
        share = max((room - tables - per_token) // 3 + tables, room - most_tokens * per_token)
        # An encoder can't cut a sequence into steps, so its tokens come first.
        output_room = min(share, room - max(program.encoder_context, 1) * per_token)
        outputs = min(max(output_room // max(per_output, 1), 1), MOST_OUTPUTS)
        self.step_tokens = tokens = min(max((room - outputs * per_output) // per_token, 0), most_tokens)
        self.step_outputs = min(outputs, tokens)

        self._end = 0
        self._take(4 * (_STEP_WORDS + tokens * self._token_words) + outputs * kv_table_bytes)
        self.weight_table = self._take(4 * weight_pages)
        self.signs_at = self._take(self.signs.nbytes)
        self.rotations = {rotation: self.signs_at + first for rotation, first in first_signs.items()}
        self.buffers = {buffer: self._take(outputs * nbytes) for buffer, nbytes in output_rows.items()}
        self.parts = self.buffers[parts]
        self.spare = self._end  # from here on, nothing is needed once the outputs are complete
        self.input_words = self._take(tokens * word_bytes)
        self.input_summaries = self._take(tokens * summary_bytes)
        self.input_factors = self._take(tokens * 4)
        self.buffers |= {buffer: self._take(tokens * nbytes) for buffer, nbytes in token_rows.items()}
        self.spare_bytes = budget.scratch_bytes - self.spare

    def describe(self, step: Step, kv_blocks: Mapping[int, Pages], candidates: int) -> NDArray[np.uint32]:
        """A Step, a Token for each row, then the page tables of each run's blocks."""
        positions, output_rows = step.positions, step.output_rows
        generated = [run.count for run in step.runs if run.generated]
        counts = [sum(generated), len(positions), len(output_rows), len(generated), candidates]
        header = np.array([*counts, 4 * self._token_words], np.uint32)
        tokens = np.zeros((len(positions), self._token_words), np.uint32)
        tokens[:, 0] = positions
        tokens[: len(output_rows), 1] = output_rows
        turns = tokens[:, _TOKEN_WORDS:]
        turns[:] = self._program.rope_table(positions).reshape(turns.shape).view(np.uint32)

        tables: list[Pages] = []
        row, words = 0, header.size + tokens.size
        for index, run in enumerate(step.runs):
            window_start, block_lists = self._blocks_of(run)
            starts = []
            for blocks in block_lists:
                starts.append(4 * words)
                tables += map(kv_blocks.__getitem__, blocks)
                words += len(blocks) and len(blocks) * len(tables[-1])
            if not block_lists[-1]:
                starts[-1] = starts[-2]
            tokens[row : row + run.count, 4:9] = *starts, window_start
            tokens[index, 2:4] = row, run.count
            row += run.count
        return np.concatenate([header, tokens.ravel(), *tables])

    def _blocks_of(self, run: Run) -> tuple[int, list[Sequence[int]]]:
        """The position at which its window's table begins, and the blocks of each table of a Token."""
        stop = divide_up(run.position + run.count, KV_BLOCK_TOKENS)
        first = max(run.position - self._program.window + 1, 0) // KV_BLOCK_TOKENS
        return first * KV_BLOCK_TOKENS, [
            run.kv_blocks[:stop] if self._has_kv else (),
            run.window_blocks[first:stop] if self._has_window else (),
            [run.next_state] if self._has_state else (),
            [run.state] if self._has_state and run.position and run.state != run.next_state else (),
        ]

    def _take(self, nbytes: int) -> int:
        start = self._end
        self._end += round_up(nbytes, _ALIGNMENT)
        return start


def _packed_signs(program: Program) -> tuple[NDArray[np.uint8], dict[Rotation, int]]:
    """As bits, with equal ones only once, and the byte at which each rotation's begin."""
    starts: dict[bytes, int] = {}
    first_signs = {}
    for rotation in dict.fromkeys(op.rotation for op in program.ops if isinstance(op, Rotate)):
        bits = np.packbits(rotation.signs < 0, bitorder="little").tobytes()
        first_signs[rotation] = starts.setdefault(bits, sum(map(len, starts)))
    return np.frombuffer(b"".join(starts), np.uint8), first_signs


def _input_row_bytes(projections: list[Projection]) -> tuple[int, int]:
    """The most that `prepare` writes for a row: words, and summaries."""
    words = summaries = 0
    for kind, columns in {(p.matrix.type, round_up(p.matrix.columns, SPAN)) for p in projections}:
        blocks = blocks_of(kind)
        words = max(words, input_bytes(kind, columns))
        summaries = max(summaries, SUMMARY_BYTES * blocks.groups(columns) * blocks.quantized)
    return words, summaries


def _parts_bytes(op: Attention) -> int:
    """Of a generated token, as heads.cl lays them out."""
    return 4 * op.heads * most_parts(op) * (op.cache.head_size + 4)
