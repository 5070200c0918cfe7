"""`nexamux chat`."""

import json
import sys
from collections.abc import Iterator
from importlib import import_module

from nexamux.cli import defaults
from nexamux.cli.connection import Url, fetch_lines, post
from nexamux.cli.terminal import printable
from nexamux.errors import NexaMuxError

Message = dict[str, str]


def chat(
    model: str,
    prompt: str | None = None,
    /,
    *,
    system: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    url: Url = defaults.URL,
) -> None:
    """Talk to a model.

    Parameters
    ----------
    model
        Its name, as `nexamux status` lists it.
    prompt
        What to ask. Without it, the chat is interactive; or, in a pipe, standard input is the prompt.
    system
        A system message to start with.
    temperature
        0 always takes the likeliest token. By default the model's setting, or else 0.7.
    max_tokens
        The longest reply.
    """
    # This also fails on a wrong name or a missing daemon before anything has been typed.
    settings = post(url, "/models/show", {"model": model})["settings"]
    temperature = settings.get("temperature", 0.7) if temperature is None else temperature
    options = {"model": model, "temperature": temperature, "max_tokens": max_tokens, "stream": True}
    history = [{"role": "system", "content": system}] if system else []
    if prompt is None and sys.stdin.isatty():
        _converse(url, options, history)
    else:
        _turn(url, options, history, sys.stdin.read() if prompt is None else prompt)


def _converse(url: str, options: dict[str, object], history: list[Message]) -> None:
    import_module("readline")  # gives `input` line editing and history
    print("Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            prompt = input("> ")
            if prompt.strip():
                history = _turn(url, options, history, prompt)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
        except NexaMuxError as error:
            print(printable(str(error)), file=sys.stderr)


def _turn(url: str, options: dict[str, object], history: list[Message], prompt: str) -> list[Message]:
    """Prints the reply as it comes, and returns the history with both new messages."""
    messages = [*history, {"role": "user", "content": prompt}]
    reply = ""
    try:
        for text in _stream(url, options | {"messages": messages}):
            reply += text
            print(printable(text.replace("\r", ""), keep="\n\t"), end="", flush=True)
    finally:
        if reply:
            print()
    return [*messages, {"role": "assistant", "content": reply}]


def _stream(url: str, body: dict[str, object]) -> Iterator[str]:
    for line in fetch_lines(url, "/v1/chat/completions", body):
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise NexaMuxError(chunk["error"]["message"])
            yield chunk["choices"][0]["delta"].get("content", "")
    raise NexaMuxError(f"The daemon at {url} went away in the middle of its reply.")
