"""A throwaway PostgreSQL cluster on loopback, made from the installed binaries. It needs no pytest.

with Cluster() as cluster:
    url = cluster.new_store()
    cluster.restart(crash=True)
"""

import contextlib
import itertools
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

HINT = "PostgreSQL's server is not installed: `apt-get install postgresql`, or put initdb on the PATH"
POOLER_HINT = "PgBouncer is not installed: `apt-get install pgbouncer`, or put it on the PATH"
QUICK_GRACE = 0.4
"""A `reconnect_grace` for whatever means to see a quick takeover."""

# Waits for a line, or for the pipe to close: so the cluster goes even if its maker is killed.
_UNDERTAKER = 'read -r _; "$1" stop -D "$2/data" -m immediate; rm -rf "$2"'

# It wipes a connection after each transaction, so that nothing left on one can be met again by luck.
_POOLER = """
[databases]
postgres = host=127.0.0.1 port={}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {}
default_pool_size = {}
unix_socket_dir =
auth_type = plain
auth_file = users
pool_mode = transaction
server_reset_query_always = 1
server_login_retry = 0.2
log_connections = 0
log_disconnections = 0
"""


def binaries():
    """The folder that holds `initdb`, or `None`. The PATH goes before Debian's place for it."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in debian), key=lambda path: float(path.parent.name), default=None)


def pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class Cluster:
    """Made and started by `with`, and removed afterwards. `settings` go into postgresql.conf.

    Its files are in a new folder `under` the given one, by default the system's for temporary files.
    """

    def __init__(self, under=None, **settings):
        self._bin = binaries()
        if self._bin is None:
            raise RuntimeError(HINT)
        self._under, self._settings = under, settings
        self._schemas = itertools.count(1)
        self._account = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self.password = secrets.token_hex(12)
        self.port = free_port()
        self.url = f"postgresql://perdure:{self.password}@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="perdure-pg-", dir=self._under))
        if self._account:
            os.chown(self.folder, self._account["user"], self._account["group"])
        self._undertaker = subprocess.Popen(
            ["sh", "-c", _UNDERTAKER, "sh", self._bin / "pg_ctl", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
            **self._account,
        )
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self._undertaker.communicate(b"\n")

    def new_store(self, reconnect_grace=QUICK_GRACE):
        """The URL of an empty store: a schema that has not been used.

        The short grace makes takeovers quick. With `None`, the store has its default.
        """
        grace = "" if reconnect_grace is None else f"reconnect_grace={reconnect_grace}&"
        return f"{self.url}?{grace}schema=store_{next(self._schemas)}"

    def start(self):
        """Returns once it takes connections."""
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-w", "-t", "120")

    def stop(self, *, crash=False):
        """With `crash` there is no checkpoint, so the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate" if crash else "fast", "-w", "-t", "120")

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def log(self):
        """What the server has logged."""
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    @contextlib.contextmanager
    def pooled_store(self, connections):
        """The URL of an empty store behind PgBouncer, which shares so many connections by transaction."""
        port = free_port()
        (self.folder / "users").write_text(f'"perdure" "{self.password}"\n')
        (self.folder / "pooler.ini").write_text(_POOLER.format(self.port, port, connections))
        command = [pgbouncer(), "pooler.ini"]
        with subprocess.Popen(
            command, cwd=self.folder, stderr=subprocess.PIPE, text=True, **self._account
        ) as pooler:
            try:
                said = []
                for line in pooler.stderr:
                    if "process up" in line:
                        break
                    said.append(line)
                else:
                    raise RuntimeError(f"pgbouncer failed:\n{''.join(said)}")
                threading.Thread(target=_discard, args=(os.dup(pooler.stderr.fileno()),), daemon=True).start()
                yield self.new_store().replace(f":{self.port}/", f":{port}/") + "&pooler=transaction"
            finally:
                pooler.kill()

    def _create(self):
        secret = self.folder / "password"
        secret.write_text(self.password)
        secret.chmod(0o644)  # the folder is private
        options = "-D data -U perdure -A password --pwfile password -E UTF8 --locale C --no-sync"
        self._run("initdb", *options.split())
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        with (self.folder / "data" / "postgresql.conf").open("a") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in (settings | self._settings).items())

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._bin / program, *arguments],
            cwd=self.folder,
            env={name: value for name, value in os.environ.items() if not name.startswith("PG")},
            capture_output=True,
            text=True,
            **self._account,
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}{self.log()[-2000:]}")


def _discard(descriptor):
    """A pipe that nobody reads would stop its writer once it is full."""
    with open(descriptor, "rb") as pipe:
        while pipe.read1():
            pass


def free_port():
    """Below the ports that the system gives to clients, so that none takes it while the server is down."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
