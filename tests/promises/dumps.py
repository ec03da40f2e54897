"""A Redis store as text, and the way back from text for each kind of store."""

import contextlib
import json
import sqlite3

from tests.redis_server import client_of

_PASSING = ("holds", "presence", "snapshot.")
"""The keys that a restart of the server loses."""


def _prefix_of(url):
    return f"{url.rpartition('prefix=')[2]}:"


def dump_redis(url):
    """Each line is one command, as a JSON array. Its key lacks the store's prefix."""
    prefix, lines = _prefix_of(url), []
    with client_of(url) as client, client.pipeline(transaction=True) as together:
        names = sorted(key.decode().removeprefix(prefix) for key in client.keys(f"{prefix}*"))
        names = [name for name in names if not name.startswith(_PASSING)]
        readers = {b"string": together.get, b"hash": together.hgetall}
        for name in names:
            read = readers.get(
                client.type(prefix + name), lambda key: together.zrange(key, 0, -1, withscores=True)
            )
            read(prefix + name)
        for name, value in zip(names, together.execute(), strict=True):
            if isinstance(value, bytes):
                lines.append(["SET", name, value.decode()])
            elif isinstance(value, dict):
                lines += [["HSET", name, field.decode(), value[field].decode()] for field in sorted(value)]
            else:
                lines += [["ZADD", name, score, member.decode()] for member, score in value]
    return "".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in lines)


def restore_redis(text, url):
    with client_of(url) as client, client.pipeline(transaction=False) as together:
        for command, name, *arguments in map(json.loads, text.splitlines()):
            together.execute_command(command, _prefix_of(url) + name, *arguments)
        together.execute()
    return url


def restore_sqlite(script, path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    return path
