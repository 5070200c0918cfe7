import os
import subprocess
import sys
from pathlib import Path


def test_the_client_example_asks_every_model(daemon_env):
    script = Path(__file__).parents[2] / "examples/ask_every_model.py"
    output = subprocess.check_output([sys.executable, script, "Hi"], env=os.environ | daemon_env, text=True)
    assert [line.split(" says ")[0] for line in output.splitlines()] == ["'tiny'", "'unruly'"]
