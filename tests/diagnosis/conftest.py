import json

import pytest

from pytest_accelsmoke.cli.main import main


@pytest.fixture
def explain_paths(capsys):
    """Runs `explain --json` on these paths, and gives its object."""

    def run(*paths):
        main(["explain", "--json", *map(str, paths)])
        return json.loads(capsys.readouterr().out)

    return run
