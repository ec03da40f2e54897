"""`perdure demo`: runs a workflow, kills its worker part-way, and shows what a second worker had to do."""

import asyncio
import contextlib
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import unquote_to_bytes

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Table

from perdure import Error, Invalid, Run, Runtime
from perdure.console import demo_workflow

_PACE = 0.05
"""Seconds between steps. Unpaced, there would be nothing to watch."""


def demo(folder: Path | None = None, /) -> None:
    """Hash a folder in a workflow, kill its worker part-way, and let another finish.

    Parameters
    ----------
    folder
        It is only read. By default, Python's standard library.
    """
    folder = Path(sysconfig.get_path("stdlib")) if folder is None else folder
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise Invalid(
            f"cannot list {_shown(folder)}: {error.strerror}; name a folder that you can read"
        ) from None
    home = Path(tempfile.mkdtemp(prefix="perdure-demo-"))
    try:
        asyncio.run(_Demo(folder.resolve(), home).play())
    except BaseException:
        shutil.rmtree(home)
        raise


class _Demo:
    def __init__(self, folder: Path, home: Path) -> None:
        self._folder, self._store, self._manifest = folder, home / "demo.db", home / "SHA256SUMS"
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._digests: dict[str, str | None] = {}
        self._first: set[str] = set()
        """The steps that the first worker began, by its own word."""
        self._second: set[str] = set()
        self._kept: int | None = None
        """How many steps the log showed as finished just after the kill."""

    async def play(self) -> None:
        self._console.print(f"Hashing {_shown(self._folder)}, slowed down so that you can watch.")
        async with Runtime([demo_workflow.manifest], store=self._store, worker=False) as runtime:
            run = await runtime.start(demo_workflow.manifest.options(id="demo"), os.fsencode(self._folder))
            tasks = [asyncio.create_task(self._follow(run)), asyncio.create_task(self._sabotage(run))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
        hashed = {name: digest for name, digest in self._digests.items() if digest is not None}
        self._manifest.write_bytes(b"".join(_line(name, digest) for name, digest in hashed.items()))
        self._report(len(hashed))

    async def _follow(self, run: Run[None]) -> None:
        with Progress("files", BarColumn(), MofNCompleteColumn(), console=self._console) as progress:
            bar = progress.add_task("files", total=None)
            async for chunk in run.stream():
                self._digests.update(chunk.value)
                progress.update(bar, completed=len(self._digests), total=(await run.data()).data["files"])
            await run.result()
            progress.update(bar, total=len(self._digests))

    async def _sabotage(self, run: Run[None]) -> None:
        async with self._worker("1") as worker:
            while True:
                self._first.add(await _next_step(worker))
                # The first step lists the files. By the time a second begins, the data has their number.
                if len(self._first) > 1 and len(self._first) - 1 > (await run.data()).data["batches"] / 2:
                    break
                await _allow_step(worker)
            worker.kill()
            self._first.update((await worker.communicate())[0].decode().split())
        self._kept = sum(event.type == "step_completed" for event in await run.events())
        self._console.print(f"Worker 1 was killed with SIGKILL (kill -9 {worker.pid}).", style="bold red")
        async with self._worker("2") as worker:
            while True:
                self._second.add(await _next_step(worker))
                await _allow_step(worker)

    @contextlib.asynccontextmanager
    async def _worker(self, name: str) -> AsyncIterator[Process]:
        # -P keeps the current folder's modules out of it, and -B keeps it from changing what it hashes.
        command = [sys.executable, "-P", "-B", "-m", "perdure.console.demo_worker", str(self._store)]
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, start_new_session=True
        )
        self._console.print(f"Worker {name} started, as process {worker.pid}.", style="green")
        try:
            yield worker
        finally:
            assert worker.stdin is not None
            worker.stdin.close()
            await worker.wait()

    def _report(self, hashed: int) -> None:
        say = self._console.print
        if self._kept is None:
            say("\nThe folder has no files, so the run was over before the kill.")
        else:
            table = Table("at the kill", "steps", "afterwards", box=None)
            table.columns[1].justify = "right"
            table.add_row("finished", str(self._kept), "kept: their results came from the store")
            table.add_row("in flight", str(len(self._first & self._second)), "ran again, on worker 2")
            table.add_row("not begun", str(len(self._second - self._first)), "ran once, on worker 2")
            say()
            say(table)
        say()
        for name, digest in self._digests.items():
            if digest is None:
                say(f"Left out, since it cannot be read: {_shown(unquote_to_bytes(name))}", style="yellow")
        say(f"Files hashed: {hashed:,}")
        say(f"Manifest:     {_shown(self._manifest)}")
        say(f"Store:        {_shown(self._store)}")
        say(f"Workflow:     {_shown(Path(demo_workflow.__file__).resolve())}")
        if hashed:
            say(f"Check it:     cd {_shown(self._folder)} && sha256sum --quiet -c {_shown(self._manifest)}")


async def _next_step(worker: Process) -> str:
    assert worker.stdout is not None
    if not (line := await worker.stdout.readline()):
        raise Error(f"the demo's worker ended by itself, with status {await worker.wait()}")
    return line.decode().strip()


async def _allow_step(worker: Process) -> None:
    assert worker.stdin is not None
    await asyncio.sleep(_PACE)
    worker.stdin.write(b"\n")


def _line(name: str, digest: str) -> bytes:
    """As `sha256sum` writes it: a leading backslash says that the name has escapes."""
    path = unquote_to_bytes(name)
    escaped = path.replace(b"\\", b"\\\\").replace(b"\n", b"\\n").replace(b"\r", b"\\r")
    return b"%s%s  ./%s\n" % (b"\\" * (escaped != path), digest.encode(), escaped)


def _shown(path: Path | bytes) -> str:
    """One word for a shell, with nothing in it that a terminal would obey."""
    if (text := os.fsdecode(path)).isprintable():
        return shlex.quote(text)
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}"
        for byte in os.fsencode(path)
    )
    return f"$'{''.join(plain)}'"
