"""Fetches a model from Hugging Face: a GGUF as it is, safetensors converted."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, errors
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from nexamux.errors import ModelError, NexaMuxError
from nexamux.weights import sentence_config
from nexamux.weights.checkpoint import shard_names
from nexamux.weights.checkpoint_tokenizer import vocabulary_metadata
from nexamux.weights.choose import choose, model_files
from nexamux.weights.configs import read_blueprint
from nexamux.weights.convert import (
    DEFAULT_TYPES,
    EMBEDDING_TYPE,
    SOURCE_KEY,
    convert_into,
    file_name,
    target_type,
)
from nexamux.weights.download import Remote, bytes_left, download, list_files
from nexamux.weights.file import ModelFile
from nexamux.weights.header import parse_header, quoted, stored_bytes
from nexamux.weights.part import Part
from nexamux.weights.receipt import digest_of
from nexamux.weights.split import part_names
from nexamux.weights.staging import Progress, check_room, move_in, no_progress, refuse_to_overwrite, staging
from nexamux.weights.tensor import TensorType

_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.*",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
    *sentence_config.FILES,
]


def pull(spec: str, folder: Path, progress: Progress = no_progress) -> Path:
    """`spec` is REPO[:QUANT]. Returns the model's path in `folder`, fetching it unless it is there."""
    address = re.sub(r"^(https?://)?(huggingface|hf)\.co/|/(tree/main/?)?$", "", spec.strip())
    repo, _, quant = address.partition(":")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo):
        raise NexaMuxError(f"{quoted(spec)} should look like OWNER/NAME or OWNER/NAME:QUANT.")
    model = repo.rpartition("/")[2]
    with _explaining_failures(repo):
        for label in [quant.upper()] if quant else [kind.name for kind in (*DEFAULT_TYPES, EMBEDDING_TYPE)]:
            embeds = None if quant else label == EMBEDDING_TYPE.name
            if _converted_from(path := folder / file_name(model, label), repo, embeds):  # needs no network
                return path

        files = list_files(repo)
        if ggufs := model_files(files):
            label, first = choose(ggufs, quant)
            parts = [_required(files, name) for name in part_names(first)]
            return _download_gguf(repo, parts, folder / file_name(model, label), progress)
        if not any(name.endswith(".safetensors") for name in files):
            raise NexaMuxError("The repository has neither GGUF nor safetensors weights.")
        kind = target_type(quant) or (EMBEDDING_TYPE if sentence_config.MODULES in files else None)
        refuse_to_overwrite(folder / file_name(model, (kind or DEFAULT_TYPES[0]).name))
        folder.mkdir(parents=True, exist_ok=True)
        source = download_checkpoint(repo, progress=progress, output=(folder, kind))
        return convert_into(source, folder, model, kind, progress, repo)


def download_checkpoint(
    repo: str,
    weights: bool = True,
    progress: Progress = no_progress,
    output: tuple[Path, TensorType | None] | None = None,
) -> Path:
    """Its folder in the Hugging Face cache. Unsupported settings are refused before the long download,
    as is a lack of room for it and for its conversion to `output`."""
    with disable_progress_bars():
        folder = Path(HfApi().snapshot_download(repo, allow_patterns=_SETTINGS_FILES))
    if not weights:
        return folder
    blueprint = read_blueprint(folder)
    vocabulary_metadata(folder, blueprint.shape)
    names = [name for name in shard_names(folder) if not (folder / name).exists()]
    if not names:
        return folder
    # The folder is named after the commit, and the weights must come from the same one.
    files, blobs = list_files(repo, folder.name), folder.parents[1] / "blobs"
    shards = [_required(files, name) for name in names]
    with staging(blobs, repo) as place:
        wanted = {shard: place / shard.digest for shard in shards if not (blobs / shard.digest).exists()}
        needs = [(blobs, bytes_left(wanted))]
        if output:
            sizes = (
                stored_bytes(output[1] or DEFAULT_TYPES[0], dims)
                for dims in blueprint.tensor_shapes().values()
            )
            # Left to choose, a conversion is never larger than a checkpoint that is already packed.
            needs.append(
                (output[0], sum(sizes) if output[1] else min(sum(sizes), sum(s.size for s in shards)))
            )
        check_room(*needs)
        download(wanted, progress)
        for path in set(wanted.values()):
            path.replace(blobs / path.name)
    with disable_progress_bars():  # the library finds the blobs, and only links to them
        HfApi().snapshot_download(repo, revision=folder.name, allow_patterns=names)
    return folder


def _required(files: Mapping[str, Remote], name: str) -> Remote:
    if name not in files:
        raise NexaMuxError(f"The repository lacks {quoted(name, 300)}.")
    return files[name]


def _download_gguf(repo: str, parts: list[Remote], path: Path, progress: Progress) -> Path:
    first = f"{path.stem}-00001-of-{len(parts):05}.gguf" if len(parts) > 1 else path.name
    paths = dict(zip(parts, (path.with_name(name) for name in part_names(first)), strict=True))
    absent = {part: path for part, path in paths.items() if not _is_there(part, path)}
    if not absent:
        return paths[parts[0]]
    refuse_to_overwrite(path, *absent.values())
    with staging(path.parent, path.name) as place:
        staged = {part: place / f"{part.digest}.partial" for part in absent}
        for leftover in set(place.iterdir()) - set(staged.values()):  # of an earlier version
            leftover.unlink()
        check_room((path.parent, bytes_left(staged)))
        download(staged, progress)
        for file in staged.values():
            with closing(Part(file)) as opened:
                parse_header(opened.read, opened.size)
        refuse_to_overwrite(*absent.values())  # again, as a download takes minutes
        for part in reversed(absent):
            move_in(staged[part], absent[part], f"{repo}@{part.digest}")
    return paths[parts[0]]


def _is_there(part: Remote, path: Path) -> bool:
    return digest_of(path) == part.digest or part.matches(path)


def _converted_from(path: Path, repo: str, embeds: bool | None) -> bool:
    """Unless `embeds` is None, it must also be that kind of model."""
    with suppress(ModelError), closing(ModelFile(path)) as file:
        has_pooling = f"{file.get('general.architecture', str)}.pooling_type" in file.metadata
        return embeds in (None, has_pooling) and file.get(SOURCE_KEY, str, "").lower() == repo.lower()
    return False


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
        raise NexaMuxError(
            f"Can't pull {repo}: the connection to Hugging Face failed ({error}). Pull again to resume."
        ) from error
    except (NexaMuxError, OSError, errors.HFValidationError, errors.XetDownloadError) as error:
        raise NexaMuxError(f"Can't pull {repo}. {str(error).rstrip('.')}.") from error
