"""The command's own behaviour, whatever the verb."""

import pytest

from tests.support.runs import start_command, tiny_run


@pytest.mark.parametrize("command", ["--help", "train --help", "report run"])
def test_a_closed_pipe_gives_no_traceback(command):
    tiny_run("run")
    with start_command(*command.split()) as process:
        process.stdout.close()
        err = process.stderr.read()
    assert process.returncode in (0, 141) and "Error" not in err and "error" not in err
