"""`perdure demo`, run as a user runs it."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from perdure import Invalid, Runtime
from perdure.console.demo import demo
from perdure.console.demo_workflow import hash_files, manifest

PERDURE = str(Path(sys.executable).with_name("perdure"))
ODD_NAMES = [b"-", b"a b", b"new\nline", b"back\\slash", b"100%41", b"[red]", "żółć".encode(), b".hidden"]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "it's [bold]\x1b[2J").mkdir()
    return folder


@pytest.fixture
def scratch(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    return scratch


def launch(folder, scratch):
    environment = {**os.environ, "TMPDIR": str(scratch), "PYTHONWARNINGS": "error"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([PERDURE, "demo", "."], cwd=folder, env=environment, text=True, **pipes)


def play(folder, scratch):
    with launch(folder, scratch) as process:
        out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    return out, Path(re.search(r"Manifest: +(.*)", out)[1]).read_bytes()


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum, of GNU coreutils")
def test_the_manifest_equals_sha256sums_and_no_finished_step_runs_again(folder, scratch):
    for module in ("storage", "runtime", "core", "asyncio", "perdure"):
        (folder / f"{module}.py").write_text("raise SystemExit('the folder shadowed a module')")
    (folder / "sub").mkdir()
    names = [*ODD_NAMES, b"sub.txt", b"sub/deep", *([b"latin-\xe9"] if sys.platform == "linux" else [])]
    for name in names:
        (folder / os.fsdecode(name)).write_bytes(name * 1000)
    (folder / "empty").touch()
    (folder / "link").symlink_to("empty")
    (folder / "loop").symlink_to(".")
    os.mkfifo(folder / "fifo")

    out, written = play(folder, scratch)

    reference = "find . -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum"
    assert written == subprocess.check_output(reference, shell=True, cwd=folder)
    rows = ("finished", "in flight", "not begun")
    kept, again, fresh = (int(re.search(rf"{row} +(\d+)", out)[1]) for row in rows)
    assert min(kept, again, fresh) > 0
    assert kept + again + fresh == 1 + written.count(b"\n"), "the listing, then a step for each file"
    assert "SIGKILL" in out
    assert "\x1b" not in out
    subprocess.run(["bash", "-c", re.search(r"Check it: +(.*)", out)[1]], check=True)


def test_an_empty_folder_gives_an_empty_manifest(folder, scratch):
    out, written = play(folder, scratch)
    assert written == b""
    assert "no files" in out


def test_ctrl_c_leaves_no_worker_and_no_files(folder, scratch):
    for number in range(50):
        (folder / str(number)).touch()
    with launch(folder, scratch) as process:
        worker = next(
            int(found[1]) for line in process.stdout if (found := re.search(r"process (\d+)", line))
        )
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert not list(scratch.iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("file", "Not a directory")])
def test_a_bad_folder_is_refused_with_its_name_and_the_cause(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(Invalid, match=f"{name}: {cause}"):
        demo(tmp_path / name)


async def test_a_file_that_cannot_be_read_has_no_digest_and_fails_nothing(folder):
    (folder / "here").touch()
    digests = await hash_files(os.fsencode(folder), ["gone", "here"])
    assert digests["gone"] is None
    assert digests["here"].startswith("e3b0c442")


async def test_many_files_are_hashed_in_batches_and_streamed_in_order(folder):
    names = [f"{number:03}" for number in range(200)]
    for name in names:
        (folder / name).touch()
    async with Runtime([manifest], store="memory://") as runtime, asyncio.timeout(60):
        run = await runtime.start(manifest, os.fsencode(folder))
        chunks = [chunk.value async for chunk in run.stream()]
    assert [name for chunk in chunks for name in chunk] == names
    assert 1 < len(chunks) < len(names)
