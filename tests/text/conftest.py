from itertools import count

import pytest

from nexamux.text.tokenizer import load_tokenizer
from tests.text.vocabularies import bpe_keys, spm_keys, write_vocabulary


@pytest.fixture
def vocabulary_file(tmp_path):
    numbers = count()
    return lambda keys, **options: write_vocabulary(tmp_path / f"{next(numbers)}.gguf", keys, **options)


@pytest.fixture
def bpe(vocabulary_file):
    return load_tokenizer(vocabulary_file(bpe_keys()))


@pytest.fixture
def spm(vocabulary_file):
    return load_tokenizer(vocabulary_file(spm_keys()))
