import os
import shutil
from contextlib import closing

import pytest

from nexamux.backends.select import open_device
from nexamux.engine.catalog import Catalog
from nexamux.errors import RequestError, UnknownModelError
from tests.model_files import write_tiny_model


@pytest.fixture
def catalog(tmp_path):
    with closing(open_device("cpu", 64 << 20, 1)) as device:
        yield Catalog(device, [tmp_path], None, on_retire=lambda: None)


def add(folder, name, **options):
    (folder / name).parent.mkdir(exist_ok=True)
    return write_tiny_model(folder / name, **options)


@pytest.mark.parametrize(
    "asked", ["Mü 1.5B", "mÜ 1.5b", "Mu\u0308 1.5B.gguf", "Mü 1.5B:latest", "sub/Mü 1.5B"]
)
def test_a_name_is_found_as_people_type_it(catalog, tmp_path, asked):
    add(tmp_path, "sub/Mü 1.5B.GGUF")
    assert catalog.find(asked).name == "Mü 1.5B"


def test_files_that_share_a_name_are_told_apart(catalog, tmp_path):
    paths = [add(tmp_path, name) for name in ("x/m.gguf", "y/m.gguf", "z/Twin.gguf", "z/twin.gguf")]
    with pytest.raises(RequestError, match="x/m or y/m"):
        catalog.find("m")
    assert [catalog.find(model.name).file.path for model in catalog.models] == paths


def test_bad_files_are_listed_with_reasons_while_the_others_serve(catalog, tmp_path):
    add(tmp_path, "good.gguf")
    add(tmp_path, "rotated.gguf", metadata={"prism.hadamard.version": 1})
    os.truncate(add(tmp_path, "half.gguf"), 100_000)
    (tmp_path / "dangling.gguf").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(UnknownModelError, match=r"Hadamard.*Known models: good\."):
        catalog.find("rotated")
    assert [entry.file.rpartition("/")[2] for entry in catalog.rejected] == [
        "dangling.gguf",
        "half.gguf",
        "rotated.gguf",
    ]
    shutil.copy(tmp_path / "good.gguf", tmp_path / "half.gguf")
    assert catalog.find("half").name == "half"


def test_a_name_reaches_no_file_outside_the_folders(catalog, tmp_path, tmp_path_factory):
    outside = add(tmp_path_factory.mktemp("outside"), "secret.gguf")
    for name in (str(outside), os.path.relpath(outside, tmp_path)):
        with pytest.raises(UnknownModelError):
            catalog.find(name)


def test_a_removed_file_is_retired(catalog, tmp_path):
    path = add(tmp_path, "m.gguf")
    model = catalog.find("m")
    path.unlink()
    with pytest.raises(UnknownModelError):
        catalog.find("m")
    assert model.retired
