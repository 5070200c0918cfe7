"""A private Ollama on a free loopback port, which holds one model at a time."""

import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from tests.daemon import wait_until

# Ollama takes Go templates, not the files' Jinja. This is ChatML, as the files' own is.
_CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
_PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class Ollama:
    process: subprocess.Popen[bytes]
    address: str

    def connect(self) -> HTTPConnection:
        return HTTPConnection(self.address, timeout=_PATIENCE_SECONDS)

    def call(self, path: str, body: object = None) -> Any:
        with closing(self.connect()) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(response.read().decode())
            return json.load(response)

    def version(self) -> str | None:
        """None until it listens."""
        if self.process.poll() is not None:
            raise RuntimeError(f"Ollama exited with {self.process.returncode}.")
        try:
            return str(self.call("/api/version")["version"])
        except ConnectionRefusedError:
            return None

    def loaded_bytes(self) -> int:
        """What it reports for the loaded model: weights, KV and compute graph."""
        [model] = self.call("/api/ps")["models"]
        return int(model["size"])

    def reads_weights(self, model: str) -> bool:
        """Given a tensor type that it doesn't know, it may compute with zeros: all tokens are then alike."""
        body = {"model": model, "prompt": "Hello", "stream": False, "logprobs": True, "top_logprobs": 5}
        [first] = self.call("/api/generate", body | {"options": {"num_predict": 1}})["logprobs"]
        return len({candidate["logprob"] for candidate in first["top_logprobs"]}) > 1


@contextmanager
def running_ollama(program: str, models: Mapping[str, Path], context: int, threads: int) -> Iterator[Ollama]:
    with tempfile.TemporaryDirectory() as home, Path(home, "log").open("wb") as log:
        address = f"127.0.0.1:{_free_port()}"
        env = {
            "PATH": os.environ.get("PATH", ""),
            "HOME": home,
            "OLLAMA_HOST": address,
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
        }
        ollama = Ollama(subprocess.Popen([program, "serve"], env=env, stdout=log, stderr=log), address)
        try:
            wait_until(ollama.version)  # type: ignore[no-untyped-call]
            for name, path in models.items():
                recipe = Path(home, "Modelfile")
                parameters = {"num_ctx": context, "num_thread": threads, "num_gpu": 0}
                recipe.write_text(
                    f'FROM {path.resolve()}\nTEMPLATE """{_CHATML}"""\n'
                    + "".join(f"PARAMETER {key} {value}\n" for key, value in parameters.items())
                )
                command = [program, "create", name, "-f", str(recipe)]
                subprocess.run(command, env=env, stdout=log, stderr=log, check=True)
            yield ollama
        except Exception as error:
            error.add_note(f"Ollama's log ends:\n{Path(log.name).read_text(errors='replace')[-2000:]}")
            raise
        finally:
            ollama.process.terminate()  # it stops its runner in turn
            ollama.process.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
