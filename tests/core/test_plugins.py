"""What a user sees of a failure in their own code."""

from pathlib import Path

import pytest

from a2c_ppo_acktr.core import plugins


@pytest.mark.parametrize(("name", "shown"), [("/task.py", False), ("_tasks/task.py", True)])
def test_a_traceback_hides_only_the_packages_own_frames(name, shown):
    file = f"{Path(plugins.__file__).parents[1]}{name}"
    with pytest.raises(ZeroDivisionError) as raised:
        exec(compile("1 / 0", file, "exec"))
    assert (file in plugins.user_traceback(raised.value)) == shown
