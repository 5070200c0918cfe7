"""Fetches a model from Hugging Face: a GGUF as it is, safetensors converted."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, RepoFile, errors

from nexamux.errors import ModelError, NexaMuxError
from nexamux.weights.checkpoint import read_config, shard_names
from nexamux.weights.checkpoint_tokenizer import tokenizer_metadata
from nexamux.weights.choose import choose, model_files
from nexamux.weights.convert import convert
from nexamux.weights.file import ModelFile
from nexamux.weights.header import quoted
from nexamux.weights.pack import FLOAT_SOURCED
from nexamux.weights.tensor import TensorType
from nexamux.weights.writer import publish

_SOURCE_KEY = "general.source.huggingface.repository"
_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.*",
    "model.safetensors.index.json",
]


def pull(spec: str, folder: Path) -> Path:
    """`spec` is REPO[:QUANT]. Returns the model's path in `folder`, fetching it unless it is there."""
    repo, _, quant = spec.partition(":")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo):
        raise NexaMuxError(f"{quoted(spec)} should look like OWNER/NAME or OWNER/NAME:QUANT.")
    with _explaining_failures(repo):
        type_name = quant.upper() or TensorType.Q8_0.name
        converted = folder / _file_name(repo, type_name)
        if _converted_from(converted, repo):  # known without the network
            return converted

        tree = HfApi().list_repo_tree(repo, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        if ggufs := model_files(sizes):
            label, source = choose(ggufs, quant)
            return _download_gguf(repo, source, sizes[source], folder / _file_name(repo, label))
        if not any(name.endswith(".safetensors") for name in sizes):
            raise NexaMuxError("The repository has neither GGUF nor safetensors weights.")
        types = {known.name: known for known in FLOAT_SOURCED}
        if type_name not in types:
            raise NexaMuxError(f"Safetensors convert to {', '.join(types)}, and not to {quoted(quant)}.")
        with _staging(converted) as staging:
            finished = staging / "converted"
            convert(download_checkpoint(repo), finished, types[type_name], {_SOURCE_KEY: repo})
            return _move_in(finished, converted)


def download_checkpoint(repo: str, weights: bool = True) -> Path:
    """Its folder in the Hugging Face cache. Unsupported settings are refused before the long download."""
    folder = Path(HfApi().snapshot_download(repo, allow_patterns=_SETTINGS_FILES))
    if weights:
        shape, _ = read_config(folder)
        tokenizer_metadata(folder, shape.vocab)
        # The folder is named after the commit, and the weights must come from the same one.
        HfApi().snapshot_download(repo, revision=folder.name, allow_patterns=shard_names(folder))
    return folder


def _download_gguf(repo: str, source: str, nbytes: int, path: Path) -> Path:
    with suppress(ModelError), closing(ModelFile(path)) as existing:
        if existing.size == nbytes:
            return path
    with _staging(path) as staging:
        downloaded = Path(HfApi().hf_hub_download(repo, source, local_dir=staging))
        # At once, so that a daemon watching the folder does not take it for a model of its own.
        finished = downloaded.rename(staging / "downloaded")
        ModelFile(finished).close()
        return _move_in(finished, path)


def _file_name(repo: str, label: str) -> str:
    name = re.sub(r"[-_.]gguf(?=$|-)", "", repo.rpartition("/")[2], flags=re.IGNORECASE)
    label = re.sub(r"[^\w.+-]", "-", label)
    return f"{label}.gguf" if label.lower().startswith(name.lower()) else f"{name}-{label}.gguf"


def _converted_from(path: Path, repo: str) -> bool:
    with suppress(ModelError), closing(ModelFile(path)) as file:
        return file.get(_SOURCE_KEY, str, "").lower() == repo.lower()
    return False


@contextmanager
def _staging(path: Path) -> Iterator[Path]:
    """A hidden folder on the same file system, removed afterwards."""
    _refuse_to_overwrite(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".pull-", dir=path.parent) as staging:
        yield Path(staging)


def _move_in(finished: Path, path: Path) -> Path:
    _refuse_to_overwrite(path)  # again, as a download takes minutes
    publish(finished, path)
    return path


def _refuse_to_overwrite(path: Path) -> None:
    if os.path.lexists(path):
        raise NexaMuxError(f"{path} already exists and is not this model; move it away and pull again.")


@contextmanager
def _explaining_failures(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise NexaMuxError(f"{repo} is gated: accept its terms on Hugging Face and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        raise NexaMuxError(
            f"{repo} was not found on Hugging Face; if it is private, set HF_TOKEN."
        ) from error
    except errors.HfHubHTTPError as error:
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        raise NexaMuxError(f"Can't pull {repo}: Hugging Face answered {status}.") from error
    except errors.HTTPError as error:  # type: ignore[attr-defined]  # the base of the HTTP client's errors
        raise NexaMuxError(f"Can't pull {repo}: the connection to Hugging Face failed ({error}).") from error
    except (NexaMuxError, OSError, errors.HFValidationError, errors.XetDownloadError) as error:
        raise NexaMuxError(f"Can't pull {repo}. {str(error).rstrip('.')}.") from error
