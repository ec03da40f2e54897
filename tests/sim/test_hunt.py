"""The long search covers each subject, and a failure that it prints can be repeated."""

import json
import shlex
from pathlib import Path

import pytest

from perdure.core.run import decide
from tests.sim import hunt

MISJUDGED = [
    json.loads(line) for line in Path(__file__).with_name("misjudged.jsonl").read_text().splitlines()
]
"""Generated cases in which the runtime is right, and which a stricter check would fail."""


@pytest.mark.parametrize("place", range(len(hunt.ROTA)))
def test_a_batch_simulates_each_of_its_seeds(place):
    first = place * hunt.BATCH
    title, counts, failures = hunt.search(range(first, first + 4))
    assert title.startswith(hunt.ROTA[place][0])
    assert (counts["seeds"], failures) == (4, [])


def test_a_failure_comes_with_the_command_that_repeats_it(monkeypatch, capsys):
    monkeypatch.setattr(decide, "_read", lambda turn, mail: None)
    first = hunt.ROTA.index(("machines", True)) * hunt.BATCH
    _, counts, failures = hunt.search(range(first, first + 40))
    assert counts["failed"] == len(failures) > 0
    _, violation, *_, command = failures[0].splitlines()
    with pytest.raises(SystemExit) as stopped:
        hunt.app(shlex.split(command)[3:])
    assert stopped.value.code == 1
    assert violation.strip().partition(":")[0] + ":" in capsys.readouterr().out


@pytest.mark.parametrize("each", MISJUDGED, ids=lambda each: each["what"])
def test_the_checks_accept_a_rare_history(each, capsys):
    hunt.again("workflows", each["seed"], each["fence"], json.dumps(each["case"]))
    assert capsys.readouterr().out.startswith("Report(seeds=1")
