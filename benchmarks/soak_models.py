"""The soak's model files, and the ways in which they change."""

import asyncio
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.model_files import write_tiny_model

MODELS = 12
CHANGING_MODELS = 4  # the others have no excuse for an error
_ARCHITECTURES = ("llama", "qwen2", "qwen3", "bitnet")
# With windows, states and experts. Some change, and some don't.
_FAMILIES = {2: "qwen35moe", 3: "lfm2", 6: "qwen35", 8: "qwen3moe", 10: "gemma4"}


@dataclass
class ServedFile:
    """A served file, which is a copy of one of its versions."""

    path: Path
    versions: list[Path]
    changes: int = 0  # odd while one is under way

    def version(self, changes: int) -> Path:
        return self.versions[changes // 2 % len(self.versions)]

    async def change(self, rng: random.Random) -> None:
        self.changes += 1
        data, aside = self.version(self.changes + 1).read_bytes(), self.path.with_suffix(".aside")
        pause = rng.uniform(0, 0.3)
        match rng.choice(["replace", "copy over", "delete", "rename"]):
            case "replace":
                aside.write_bytes(data)
                aside.replace(self.path)
            case "copy over":
                with self.path.open("wb", buffering=0) as file:
                    cut = file.write(data[: rng.choice([0, 100, rng.randrange(len(data))])])
                    await asyncio.sleep(pause)
                    file.write(data[cut:])
            case "delete":
                self.path.unlink()
                await asyncio.sleep(pause)
                self.path.write_bytes(data)
            case "rename":
                self.path.rename(aside)
                await asyncio.sleep(pause)
                aside.write_bytes(data)
                aside.rename(self.path)
        self.changes += 1


def make_models(home: Path) -> list[ServedFile]:
    for folder in ("served", "versions"):
        (home / folder).mkdir()
    models = []
    for index in range(MODELS):
        architecture = _FAMILIES.get(index, _ARCHITECTURES[index % 4])
        shape = {} if index in _FAMILIES else {"layers": 1 + index % 3}
        versions = [
            write_tiny_model(
                home / f"versions/m{index}-v{version}.gguf",
                architecture,
                "Q8_0" if index % 2 else "TQ2_0",
                seed=index + MODELS * version,
                **shape,
            )
            for version in range(2 if index < CHANGING_MODELS else 1)
        ]
        models.append(ServedFile(shutil.copy(versions[0], home / f"served/m{index}.gguf"), versions))
    return models
