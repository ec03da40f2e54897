"""The code in the docs runs: a page's Python blocks, in order, are one script."""

import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.promises.test_surface import promised

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
RUN_ELSEWHERE = {ROOT / "docs" / "hatchet.md"}
"""Their code needs a server, so the tests that have one run it."""


def script_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M))


@pytest.mark.parametrize(
    "page", sorted({*filter(script_of, PAGES)} - RUN_ELSEWHERE), ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page, tmp_path, request, monkeypatch):
    if "REDIS_URL" in script_of(page):
        monkeypatch.setenv("REDIS_URL", request.getfixturevalue("redis_url"))
    (tmp_path / "page.py").write_text(script_of(page), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-W", "error", "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr


def test_every_link_leads_to_a_file():
    broken = [
        (page.name, target)
        for page in PAGES
        for target in re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
        if not (page.parent / target).exists()
    ]
    assert not broken


def test_the_reference_can_find_every_promised_attribute():
    """It is read from the source, by a tool that passes over `self.a, self.b = ...`."""
    unseen = set()
    for path in filter(re.compile(r"perdure[\w.]*\.[A-Z]\w*").fullmatch, lines := promised()):
        for base in getattr(pydoc.locate(path), "__mro__", ()):
            made = vars(base).get("__init__")
            if inspect.isfunction(made) and made.__code__.co_filename.endswith(".py"):
                targets = re.findall(r"^ +(self\.\w+(?:, self\.\w+)+) =", inspect.getsource(made), re.M)
                names = set(re.findall(r"self\.(\w+)", " ".join(targets))) - {*inspect.get_annotations(base)}
                unseen |= {f"{path}.{name}" for name in names} & lines
    assert not unseen
