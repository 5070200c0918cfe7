import re

from nexamux.sizes import MIB, parse_budget
from tests.daemon import run_command


def test_three_models_take_turns_within_the_budget(backend):
    result = run_command("nexamux", "demo", "--backend", backend)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(backend)
    turns = re.findall(r"^(\S+): 24 tokens.*\n  tokens (.*)", result.stdout, re.MULTILINE)
    assert len(set(turns)) == 3 and turns[:3] == turns[3:]
    assert "gave up" in result.stdout
    assert parse_budget(re.search(r"peak (.*?);", result.stdout)[1]) <= 10 * MIB
    assert max(map(len, result.stdout.splitlines()[1:])) <= 80
