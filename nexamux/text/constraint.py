"""Holds a reply to its grammar, with llguidance."""

import re
import subprocess
import sys
import threading
from copy import copy
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from nexamux.errors import RequestError
from nexamux.text.checks import OPTIONAL_PROPERTIES, check_enforceable
from nexamux.text.grammar import write_grammar
from nexamux.text.layout import Layout
from nexamux.text.sharing import sharing_the_gil
from nexamux.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHE_BYTES = 64 << 20
_BYTES_PER_TOKEN = 200  # llguidance's trie, and the tokenizer that is its key
_MOST_LEXER_STATES = 50_000  # up to 2 KB each, and a counted string takes one for each byte
_MOST_CHOICES = 10 * OPTIONAL_PROPERTIES  # Earley items at one place in a reply
_MOST_UNMASKED = 64  # only a mask renews the lexer's allowance of work
# A shorter grammar can do no harm, and isn't worth starting a process for.
_UNTRIED_CHARACTERS = 4096
_TRIAL_SECONDS, _TRIAL_BYTES = 2, 128 << 20
_TRIAL_SCRIPT = Path(__file__).with_name("grammar_trial.py")


class Constraint:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: "LLMatcher", size: int, field: str) -> None:
        self._matcher = matcher
        self._size = size
        self._field = field
        self._unmasked = 0  # tokens since the latest mask

    def fresh(self) -> Self:
        """For another reply."""
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def complete(self) -> bool:
        """Nothing more can be written."""
        return self._matcher.is_stopped()

    def allows(self, token: int) -> bool:
        """Far cheaper than `allowed`."""
        return bool(self._matcher.validate_tokens([token]))

    def allowed(self) -> NDArray[np.bool_]:
        self._unmasked = 0
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        self._unmasked += 1
        if self._unmasked == _MOST_UNMASKED and not self.complete:
            self.allowed()

    def allowed_start(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def _check(self) -> None:
        """Only allowed tokens are taken, so any error is a limit, whatever llguidance calls it."""
        if self._matcher.is_error():
            message = (
                "The reply can't be held to its schema any further: a `pattern` is too intricate, "
                "thousands of choices are open at once, "
                f"or a string with a `maxLength` has come near {_MOST_LEXER_STATES:,} bytes."
            )
            raise RequestError(message, self._field, "unsupported_schema")


def compile_constraint(
    tokenizer: Tokenizer, layout: Layout, field: str, begun: str = ""
) -> Constraint | None:
    """Blocks. `field` is to blame for the layout's schema, and a reply carries on from `begun`."""
    if not layout.constrained:
        return None
    check_enforceable(layout.schema, field, f"The schema in `{field}`")
    for tool in layout.calls.enforced if layout.calls else ():
        check_enforceable(tool.parameters, "tools", f"The schema of the tool {tool.name!r}")
    grammar = write_grammar(layout, tokenizer.settings.adds_space)
    blamed = "tools" if layout.schema is None else field
    if len(grammar) > _UNTRIED_CHARACTERS and not _survives(grammar):
        message = (
            f"What `{blamed}` asks for is too complex: its chains of `$ref` are too long, or it can't be "
            f"compiled within {_TRIAL_SECONDS} s of CPU time and {_TRIAL_BYTES >> 20} MiB."
        )
        raise RequestError(message, blamed, "unsupported_schema")
    matcher = _matcher(tokenizer, grammar)
    if matcher.is_error():
        raise _refusal(tokenizer, layout, field, matcher)
    if layout.schema is not None and begun.strip():
        tokens = _grammar_tokenizer(tokenizer).greedy_tokenize(begun.lstrip())
        if matcher.try_consume_tokens(tokens) < len(tokens):
            raise RequestError("The message to be continued does not begin as the schema demands.", field)
    return Constraint(matcher, tokenizer.size, blamed)


@cached(LRUCache(256), key=lambda grammar: sha256(grammar.encode()).digest(), condition=threading.Condition())
def _survives(grammar: str) -> bool:
    command = [sys.executable, "-P", str(_TRIAL_SCRIPT), str(_TRIAL_SECONDS), str(_TRIAL_BYTES)]
    return subprocess.run(command, input=grammar.encode(), capture_output=True).returncode == 0


def _matcher(tokenizer: Tokenizer, grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits  # most daemons never need it

    limits = LLParserLimits(
        max_items_in_row=_MOST_CHOICES, max_lexer_states=_MOST_LEXER_STATES, verbose_errors=False
    )
    matcher = LLMatcher(_grammar_tokenizer(tokenizer), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # finds a schema that nothing can begin, and warms the lexer up
    return matcher


def _refusal(tokenizer: Tokenizer, layout: Layout, field: str, matcher: "LLMatcher") -> RequestError:
    """Compiles the parts one by one, to name the one at fault."""
    subject = f"The schema in `{field}`"
    if calls := layout.calls:
        alone = ((tool, Layout(tokenizer, calls=replace(calls, tools=[tool]))) for tool in calls.enforced)
        failing = (tool for tool, part in alone if _matcher(tokenizer, write_grammar(part, False)).is_error())
        faulty = next((tool.name for tool in failing), None)
        if faulty or layout.schema is None:
            subject, field = f"The schema of the tool {faulty!r}" if faulty else "This set of tools", "tools"
    return RequestError(f"{subject} is not supported: {_reason(matcher)}", field, "unsupported_schema")


def _reason(matcher: "LLMatcher") -> str:
    """llguidance's words, without its excerpt of our grammar."""
    reason = re.split(r"\n +\d+ \| ", matcher.get_error())[0].rpartition("JSON schema: ")[2]
    reason = re.split("<non-verbose|<backtrace", reason)[0].replace("NoExtensionBias", "nothing can match it")
    return " ".join(reason.split())[:300].rstrip(".") + "."


class _Vocabulary:
    """A tokenizer as llguidance's wrapper wants it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.eos_token_id = min(tokenizer.stop_tokens)
        self.tokens = [tokenizer.token_bytes(token) for token in sharing_the_gil(range(tokenizer.size))]
        # llguidance marks special tokens with the byte 0xFF, so no text may start with it.
        self.special_token_ids = [
            token
            for token, data in sharing_the_gil(enumerate(self.tokens))
            if data[:1] in (b"", b"\xff") or not tokenizer.is_text(token) or token in tokenizer.stop_tokens
        ]

    def __call__(self, data: bytes) -> list[int]:
        """Only for text that a grammar forces, and ours force none."""
        return []


@cached(
    LRUCache(CACHE_BYTES, getsizeof=lambda built: min(built.vocab_size * _BYTES_PER_TOKEN, CACHE_BYTES)),
    condition=threading.Condition(),
)
def _grammar_tokenizer(tokenizer: Tokenizer) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if not tokenizer.stop_tokens:
        raise RequestError(
            "This model has no end-of-text token, so it can't be held to tools or a schema.", "model"
        )
    vocabulary = _Vocabulary(tokenizer)
    # Slices would speed up masks inside strings for twice the memory, but few tokens need a mask.
    built = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(tokenizer.stop_tokens), slices=[])
    vocabulary.tokens.clear()  # llguidance has its own copy, and keeps the wrapper
    return built
