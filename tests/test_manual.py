"""The manual's commands, run at a tiny budget, and its links."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

from a2c_ppo_acktr.cli.flags import Parser
from a2c_ppo_acktr.cli.main import _VERBS
from tests.support.runs import ROOT, tiny_run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STARTS = {
    "a2c-ppo ": "",
    "$ a2c-ppo ": "",
    "python main.py ": "train ",
    "make train ARGS=": "train ",
}
TINY = {
    "train": "--num-env-steps 16 --num-processes 2 --num-steps 8 --num-mini-batch 1 --ppo-epoch 1 "
    "--warmup-steps 0 --num-workers 0 --gail-warmup-epoch 1",
    "resume": "--num-env-steps 512",
    "eval": "--episodes 1 --num-workers 0",
    "record": "--episodes 1 --num-workers 0",
    "enjoy": "--episodes 1 --max-steps 2 --video shown.gif",
}
# These need a foreign file or minutes of work. Their flags are checked; other tests run them.
ONLY_PARSED = re.compile(
    r"^(bench|import|tune) |mine:Env|map_size|mjlab/|brax/|runs/(search|after)"
)


def blocks(page):
    return re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    for block in blocks(page):
        for line in block.replace("\\\n", " ").splitlines():
            for start, verb in STARTS.items():
                if line.startswith(start):
                    rest = line.removeprefix(start).replace("FLAGS", "--preset cartpole")
                    yield verb + (rest.strip('"') if start.endswith("=") else rest)


@pytest.mark.parametrize("page", [p for p in PAGES if any(commands(p))], ids=lambda p: p.name)
def test_a_pages_commands_work_in_order(page, cli, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    for block in blocks(page):
        if name := re.match(r"# (\w+\.(py|toml))\n", block):
            Path(name[1]).write_text(block)
    for command in commands(page):
        verb, *arguments = shlex.split(command, comments=True)
        if ONLY_PARSED.search(command):
            parser = Parser()
            import_module(f"a2c_ppo_acktr.cli.{_VERBS[verb][0]}").add_arguments(parser)
            parser.parse(arguments)
            continue
        for name in [] if verb in ("train", "check-env") else arguments:
            if re.match(r"RUN$|runs/|upstream/", name) and not Path(name).exists():
                tiny_run(f"{name}/one" if verb in ("plot", "report") else name)
        if verb == "train" and page.name != "README.md" and "--engine" not in arguments:
            arguments += ["--engine", "torch"]  # compiling takes longer than so short a run
        status, _, err = cli(verb, *arguments, *TINY.get(verb, "").split())
        assert status == 0, f"{command}\n{err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{path}#{anchor}"
