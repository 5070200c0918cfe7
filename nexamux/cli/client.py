"""`nexamux`. A command's module is imported only when it runs, so `status` never waits for NumPy."""

from cyclopts import App, Parameter

from nexamux import __version__
from nexamux.cli.launch import launch

COMMANDS = {
    "status": "Show what holds the daemon's budget.",
    "chat": "Talk to a model.",
    "pull": "Download a model from Hugging Face: a GGUF as it is, safetensors converted.",
    "demo": "Watch three small models share a budget. Needs no daemon.",
    "bench": "Time a model file. Needs no daemon.",
    "perplexity": "Score a text with a model file. Needs no daemon.",
}

app = App(
    name="nexamux",
    help="Get models for nexamuxd, talk to them, and see its memory.",
    version=__version__,
    default_parameter=Parameter(negative=()),
)
for name, summary in COMMANDS.items():
    app.command(f"nexamux.cli.{name}:{name}", help=summary)


def main() -> None:
    launch(app)
