"""The Django app, in real processes of the example's project."""

import asyncio
import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import asyncpg
import httpx
import pytest

from perdure import Runtime
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]
SHOP = ROOT / "examples" / "django_shop"
SETTINGS = """
from settings import *
INSTALLED_APPS += ["tests.integrations.django_app"]
DATABASES = {{"default": {database!r}}}
"""


class Project:
    def __init__(self, folder, database):
        (folder / "trial.py").write_text(SETTINGS.format(database=database))
        paths = os.pathsep.join(map(str, (folder, SHOP, ROOT)))
        environment = os.environ | {"DJANGO_SETTINGS_MODULE": "trial", "PYTHONPATH": paths}
        self.options = {"cwd": folder, "env": environment, "text": True}

    def python(self, *arguments):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=100, **self.options)
        assert done.returncode == 0, done.stderr
        return done

    def manage(self, *arguments):
        return self.python(SHOP / "manage.py", *arguments)

    @contextlib.contextmanager
    def running(self, *arguments, **options):
        with subprocess.Popen(
            [sys.executable, *arguments], start_new_session=True, **self.options, **options
        ) as process:
            try:
                yield
            finally:
                os.killpg(process.pid, signal.SIGKILL)

    def worker(self):
        return self.running(SHOP / "manage.py", "perdure", "worker", "--log-level", "error")


@pytest.fixture
def on_sqlite(tmp_path):
    return Project(tmp_path, {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db.sqlite3")})


@pytest.fixture
async def on_postgres(tmp_path, cluster):
    """Also has `sql`, a connection to its database, and `store`."""
    name = f"django_{tmp_path.name.lower()}"
    with_admin = await asyncpg.connect(cluster.url)
    await with_admin.execute(f"CREATE DATABASE {name}")
    await with_admin.close()
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "CONN_MAX_AGE": None}
    database |= {"USER": "perdure", "PASSWORD": cluster.password, "HOST": "127.0.0.1", "PORT": cluster.port}
    project = Project(tmp_path, database | {"OPTIONS": {"server_side_binding": True, "sslmode": "disable"}})
    project.store = f"{cluster.url.removesuffix('postgres')}{name}"
    project.sql = await asyncpg.connect(project.store)
    yield project
    await project.sql.close()


async def test_a_project_on_postgres_under_gunicorn(on_postgres):
    project = on_postgres
    project.manage("migrate")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gunicorn = ["-m", "gunicorn", "--preload", "--workers=2", f"--bind=fd://{listener.fileno()}"]
        gunicorn += ["--no-control-socket", "tests.integrations.django_app.wsgi"]
        with project.running(*gunicorn, pass_fds=[listener.fileno()]), project.worker():
            base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with (
                httpx.AsyncClient(base_url=base_url, timeout=60, trust_env=False) as web,
                Runtime(store=project.store) as rt,
            ):
                replies = await asyncio.gather(
                    *(web.post(f"/orders/{item}") for item in ["unicorn", "tea"] * 4)
                )
                assert [reply.status_code for reply in replies] == [409, 200] * 4
                runs = {reply.json()["run"] for reply in replies[1::2]}
                assert [await rt.get(run).result(timeout=60) for run in runs] == ["shipped"] * 4
                assert {info.id async for info in rt.runs(workflow="fulfil")} == runs
                assert (
                    await project.sql.fetchval("SELECT count(*) FROM orders_order WHERE status = 'shipped'")
                    == 4
                )

                assert await (await rt.start("lose_connections")).result(timeout=60) == [2, 2, 2, 2]
                assert await (await rt.start("census")).result(timeout=60) == 4
                # The server lists a closed connection until its process has ended, so a few may count twice.
                assert 1 < await (await rt.start("burst", 500)).result(timeout=100) <= 2 * 20

                async def steps_have_let_go():
                    named = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'burst'"
                    return await project.sql.fetchval(named) == 0

                await eventually(steps_have_let_go)


def test_a_project_on_djangos_default_sqlite(on_sqlite):
    on_sqlite.manage("migrate")
    on_sqlite.python("-m", "tests.integrations.django_app.script")
    with on_sqlite.worker():
        assert (
            json.loads(on_sqlite.manage("perdure", "result", "kept", "--settings", "trial").stdout)
            == "shipped"
        )


def test_the_projects_own_tests_pass_on_sqlite(on_sqlite, tmp_path):
    assert "Ran 4 tests" in on_sqlite.manage("test", "orders").stderr
    assert not (tmp_path / "db.sqlite3").exists()


async def test_the_projects_own_tests_pass_on_postgres(on_postgres):
    assert "Ran 4 tests" in on_postgres.manage("test", "orders").stderr
    assert await on_postgres.sql.fetchval("SELECT to_regnamespace('perdure')") is None


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "django", None)
    monkeypatch.delitem(sys.modules, "perdure.integrations.django", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[django\]"'):
        importlib.import_module("perdure.integrations.django")


def test_mail_that_is_kept_in_memory_is_not_taken_for_a_test(on_sqlite):
    script = """
from django.core import mail
from orders.workflows import fulfil
from perdure.integrations.django import runtime
mail.get_connection("django.core.mail.backends.locmem.EmailBackend")
runtime().start(fulfil.options(id="after-the-mail"), 1)
"""
    on_sqlite.manage("shell", "-c", script)
    assert "after-the-mail" in on_sqlite.manage("perdure", "runs").stdout


def test_a_process_step_under_the_test_runner_sees_the_tests_database(on_sqlite, tmp_path):
    assert "Ran 2 tests" in on_sqlite.manage("test", "tests.integrations.django_app.cases").stderr
    assert not (tmp_path / "db.sqlite3").exists()


def test_a_process_step_runs_in_a_program_that_has_no_settings_module(on_sqlite, tmp_path):
    (tmp_path / "squares").mkdir()
    (tmp_path / "squares" / "workflows.py").write_text("""
from perdure import step, workflow

@step(executor="process")
def square(n: int) -> int:
    return n * n

@workflow
async def nine() -> int:
    return await square(3)
""")
    script = """
import django.conf
from perdure.integrations.django import runtime
django.conf.settings.configure(INSTALLED_APPS=["squares"], PERDURE={"STORE": "memory://", "WORKER": True})
django.setup()
print(runtime().start("nine").result(timeout=60))
"""
    del on_sqlite.options["env"]["DJANGO_SETTINGS_MODULE"]
    assert on_sqlite.python("-c", script).stdout == "9\n"


def test_a_process_step_that_uses_the_runtime_does_not_become_a_worker(on_sqlite, tmp_path):
    with (tmp_path / "trial.py").open("a") as settings:
        settings.write('PERDURE = {"WORKER": True}')
    script = """
from perdure.integrations.django import runtime
print(runtime().start("roll_call").result(timeout=60))
"""
    assert on_sqlite.manage("shell", "-c", script).stdout.splitlines()[-1] == "1"


def test_calls_inside_atomic_answer_under_the_test_runner_as_they_do_outside(on_sqlite):
    assert "Ran 7 tests" in on_sqlite.manage("test", "tests.integrations.django_app.within_cases").stderr


def test_a_run_that_a_test_leaves_going_does_not_reach_the_next(on_sqlite):
    assert "Ran 11 tests" in on_sqlite.manage("test", "tests.integrations.django_app.leftover_cases").stderr
