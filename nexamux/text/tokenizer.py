"""Text to token ids and back, by a file's own vocabulary."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from weakref import WeakKeyDictionary

import regex
from cachetools import LRUCache, cached

from nexamux.errors import ModelError, RequestError
from nexamux.text.bpe import BytePairs
from nexamux.text.literals import Literals
from nexamux.text.sentencepiece import SentencePieces
from nexamux.text.settings import (
    MERGES,
    SCORES,
    SUPPRESSED,
    TOKEN_TYPES,
    TOKENS,
    TokenizerSettings,
    read_settings,
)
from nexamux.text.sharing import sharing_the_gil
from nexamux.text.shielding import shield, unshield, without_surrogates
from nexamux.text.vocabulary import BYTE_TOKEN, Kind, Vocabulary
from nexamux.text.wordpiece import WordPieces
from nexamux.weights.file import ModelFile
from nexamux.weights.header import Array

CACHE_BYTES = 64 << 20
# Merging takes a few hundred bytes a character, so a longer word is merged in parts.
MAX_WORD_CHARACTERS = 1 << 14

_REMEMBERED_WORDS = 8192
_REMEMBERED_WORD_CHARACTERS = 16
_REMEMBERED_WORD_BYTES = 300
_TAG = re.compile(r".?<.+>|\[.+\]")
# Gemma has tokens for these, and knows web pages by them.
_HTML = re.compile(
    "</?(?:[abisu]|h[1-6]|t[dhr]|t(?:able|body|foot|head)|em|strong|su[bp]|code|caption|blockquote"
    "|html|body|img|span|bbox|ul|li|div|iframe|footer)>"
)
_LEADING_SPACE = regex.compile(r"\s*")
_UNTRIMMED = ("<unk>", "<s>", "<|endoftext|>")


class Tokenizer:
    def __init__(self, file: ModelFile) -> None:
        self.settings = settings = read_settings(file)
        self._vocabulary = vocabulary = Vocabulary(file, settings)
        self._model: BytePairs | WordPieces | SentencePieces
        if settings.split_rules:
            self._model = BytePairs(file, vocabulary, settings.split_rules)
        elif settings.word_pieces:
            self._model = WordPieces(vocabulary, settings.word_pieces)
        else:
            self._model = SentencePieces(file, vocabulary, settings)
        self._encode_short_word = lru_cache(_REMEMBERED_WORDS)(self._model.encode_word)
        self._added = Literals(vocabulary.of_kind(Kind.ADDED))
        self.controls = Literals(vocabulary.of_kind(Kind.UNKNOWN) | vocabulary.of_kind(Kind.CONTROL))
        # Added tokens that give a prompt its structure, as opposed to runs of spaces and the like.
        added = self._added.tokens
        tags = {text: added[text] for text in added if _TAG.fullmatch(text) and not _HTML.fullmatch(text)}
        self.markers = Literals(self.controls.tokens | tags)
        trimming = self.markers.tokens if settings.trims_after_tokens else {}
        self._trimming = {token for text, token in trimming.items() if text not in _UNTRIMMED}
        self.size: int = settings.size
        self.stop_tokens: frozenset[int] = vocabulary.stop_tokens
        listed = file.numbers(SUPPRESSED).tolist() if SUPPRESSED in file.metadata else ()
        self.suppressed = frozenset(int(token) for token in listed if 0 <= token < self.size)  # never sampled
        parts = (vocabulary, self._model, self._added, self.controls, self.markers)
        self.nbytes = sum(part.nbytes for part in parts) + _REMEMBERED_WORDS * _REMEMBERED_WORD_BYTES

    def encode(self, text: str) -> list[int]:
        """Control tokens' spellings are parsed, and BOS is added if the file says so, but never twice."""
        return self.with_bos(self.encode_part(without_surrogates(text)))

    def encode_rendered(self, text: str) -> list[int]:
        """What a chat template wrote. The spellings hidden by `shielding.shield` stay text, and SentencePiece
        puts no space before one that the template has, as Mistral's do after each control token."""
        return self.with_bos(list(chain.from_iterable(sharing_the_gil(self._runs(text, _lacks_space)))))

    def encode_part(self, text: str, spaced: bool = True) -> list[int]:
        """Shielded text, with no BOS. `spaced` is whether SentencePiece puts its space before it."""
        return list(chain.from_iterable(sharing_the_gil(self._runs(text, lambda _: spaced))))

    def encode_document(self, text: str, most: int | None = None) -> list[int]:
        """For an embedding: all of it is text, between the file's own first and last tokens. Those are kept
        if it is cut to `most` tokens."""
        tokens, closing = self.with_bos([]), self.settings.closing
        room = None if most is None else max(len(tokens), most - len(closing))
        for run in sharing_the_gil(self._runs(self.as_text(text), lambda _: True)):
            tokens += run
            if room is not None and len(tokens) >= room:
                break
        return [*tokens[:room], *closing]

    def with_bos(self, tokens: list[int]) -> list[int]:
        bos = self.settings.bos
        return (
            [bos, *tokens] if self.settings.adds_bos and bos is not None and tokens[:1] != [bos] else tokens
        )

    def as_text(self, text: str) -> str:
        """Shielded so that no control token comes of it."""
        text = without_surrogates(text)
        return shield(text, self.controls.possible_starts(text))

    def as_data(self, text: str) -> str:
        """Shielded so that no marker does either. A tool's result must not be able to close its own tag."""
        text = without_surrogates(text)
        return shield(text, self.markers.possible_starts(text))

    def find(self, spelling: str) -> int | None:
        """The token that the file spells so, whatever its kind."""
        token = self.markers.tokens.get(spelling)
        return self._vocabulary.normal.get(spelling) if token is None else token

    def token_bytes(self, token: int) -> bytes:
        """Its spelling, even for a control token. It may hold only part of a character."""
        spelling, kind = self._vocabulary.spelling(token), self._vocabulary.kinds[token]
        if kind == Kind.BYTE and (byte := BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        return self._model.to_bytes(spelling) if kind == Kind.NORMAL else spelling.encode()

    def is_text(self, token: int) -> bool:
        """Whether a reply shows this token."""
        return self._vocabulary.kinds[token] not in (Kind.CONTROL, Kind.UNKNOWN, Kind.UNUSED)

    def decode(self, tokens: Sequence[int]) -> str:
        """A prompt's text, with its control tokens spelled out."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise RequestError(
                    f"Token {token} is outside the vocabulary of {self.size} tokens.", "prompt"
                )
        text = b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.settings.adds_space else text

    def _runs(self, text: str, spaced: Callable[[str], bool]) -> Iterator[Iterable[int]]:
        trims = False
        for part in self.controls.split(text):
            for piece in [part] if isinstance(part, int) else self._added.split(part):
                if isinstance(piece, int):
                    trims = piece in self._trimming
                    yield [piece]
                elif words := unshield(_LEADING_SPACE.sub("", piece, count=1) if trims else piece):
                    yield from self._word_runs(words, spaced(words))

    def _word_runs(self, text: str, spaced: bool) -> Iterator[Iterable[int]]:
        for word in self._model.words(text, spaced):
            if len(word) <= _REMEMBERED_WORD_CHARACTERS:
                yield self._encode_short_word(word)
            else:
                for start in range(0, len(word), MAX_WORD_CHARACTERS):
                    yield self._model.encode_word(word[start : start + MAX_WORD_CHARACTERS])


def _lacks_space(text: str) -> bool:
    return not text.startswith(" ")


def check_tokenizer(file: ModelFile) -> int:
    """Returns the size of the vocabulary, having read only the header."""
    return read_settings(file).size


@cached(WeakKeyDictionary(), key=lambda file: file, lock=threading.Lock())
def _identity(file: ModelFile) -> tuple[TokenizerSettings, bytes]:
    digest = hashlib.sha256()
    for key in (TOKENS, TOKEN_TYPES, MERGES, SCORES, SUPPRESSED):
        if isinstance(array := file.metadata.get(key), Array):
            digest.update(f"{key} {array.type} {array.nbytes}".encode())
            digest.update(file.read(array.offset, array.nbytes))
    return read_settings(file), digest.digest()


_building = threading.Lock()  # so that the brief peaks of two loads don't add up


@cached(
    LRUCache(CACHE_BYTES, getsizeof=lambda tokenizer: tokenizer.nbytes),
    key=_identity,
    condition=threading.Condition(),
)
def load_tokenizer(file: ModelFile) -> Tokenizer:
    """Files with the same vocabulary share one."""
    with _building:
        tokenizer = Tokenizer(file)
    if file.changed():  # what was read may not be the vocabulary that it would be shared as
        raise ModelError("The file changed while its vocabulary was being read.")
    return tokenizer
