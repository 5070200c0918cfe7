"""`nexamux`. A command's module is imported only when it runs, so `status` never waits for NumPy."""

from cyclopts import App, Parameter

from nexamux import __version__
from nexamux.cli.launch import launch

COMMANDS = {
    "status": "Show what holds the daemon's budget.",
    "top": "Watch the budget, live.",
    "chat": "Talk to a model.",
    "pull": "Download a model from Hugging Face: a GGUF as it is, safetensors converted.",
    "doctor": "Show what this machine offers, and why a GPU isn't used.",
    "service": "Install or remove the systemd service.",
    "convert": "Convert a folder of safetensors to a GGUF file.",
    "list": "Show the models in the folders. Needs no daemon.",
    "inspect": "Show what a model is, and the budgets that it needs. Needs no daemon.",
    "verify": "Check a model on each device and in a tiny budget. Needs no daemon.",
    "rm": "Delete a model that pull or convert wrote.",
    "demo": "Watch three small models share a budget. Needs no daemon.",
    "bench": "Time a model file. Needs no daemon.",
    "gpu-report": "Measure a GPU against the targets, on models that it makes. Needs no daemon.",
    "perplexity": "Score a text with a model file. Needs no daemon.",
}
CONTROLS = {
    "pin": "Load a model's weights, and keep them.",
    "unpin": "Let a model's weights be evicted again.",
    "load": "Page a model in ahead of its first request.",
    "unload": "Give back a model's weights.",
    "set_": "Show or change a model's priority, TTL, context and sampling defaults.",
    "alias": "Serve a model under another name too, with its own sampling defaults.",
    "unalias": "Remove an alias.",
}

app = App(
    name="nexamux",
    help="Get models for nexamuxd, talk to them, and see its memory.",
    version=__version__,
    default_parameter=Parameter(negative=()),
)
for name, summary in COMMANDS.items():
    module = name.replace("-", "_")
    app.command(f"nexamux.cli.{module}:{module}", name=name, help=summary)
app.command("nexamux.cli.cluster:app", name="cluster", help="Start, join or check a cluster of machines.")
for name, summary in CONTROLS.items():
    app.command(f"nexamux.cli.control:{name}", name=name.rstrip("_"), help=summary, group="Until a restart")


def main() -> None:
    launch(app)
