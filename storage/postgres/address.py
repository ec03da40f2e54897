"""A `postgresql://` URL, split into what the driver gets, what perdure reads, and what may be shown."""

import itertools
import math
import re
import string
from urllib.parse import parse_qsl, quote, urlencode

import attrs

from perdure.core.errors import Invalid

_URL = re.compile(
    r"""postgres(?:ql)?(?:\+\w+)?://
    (?P<login>(?P<user>[^:@/?\#\[\]]*)(?::[^@/?\#\[\]]*)?@)?
    (?P<place>
        (?:(?:\[[^\]@/?\#]+\]|[^:,@/?\#\[\]\s]*)(?::\d{1,5})?(?:,|(?=[/?]|$)))+
        (?:/[^@?\#]*)?
    )
    (?:\?(?P<query>[^@\#]*))?""",
    re.VERBOSE | re.IGNORECASE,
)
"""Stricter than the driver, which would take part of an unescaped password for a host, and quote it."""
_STRAY = re.compile(r"password\s*=", re.IGNORECASE)
_TLS_FILES = ("sslcert", "sslkey", "sslrootcert", "sslcrl")
_OPTIONS = re.compile(
    r"""schema|pooler|(connect|command)_timeout|host|port|dbname|database|user|passfile|service|options
    |application_name|target_session_attrs|krbsrvname|gsslib
    |ssl(mode|cert|key|rootcert|crl|negotiation|_(min|max)_protocol_version)|(ssl)?password""",
    re.VERBOSE,
)
"""What may follow a password. Anything else may be the rest of it, which the server would quote."""
_SCHEMA = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,39}")


@attrs.frozen(kw_only=True)
class Address:
    dsn: str = attrs.field(repr=False)
    shown: str
    """Names the store in messages. It holds no password."""
    schema: str
    pooled: bool
    """A transaction pooler is in between, so nothing lasts longer than a transaction."""
    tls_files: dict[str, str]
    connect_timeout: float
    command_timeout: float


def parse(url: str) -> Address:
    url = url.strip()
    match = _URL.fullmatch(url) if url.isprintable() else None
    if match is None or _misplaces_password(match):
        raise Invalid(
            "store must look like postgresql://user:password@host:5432/database; "
            "write any of @ / ? # [ ] in a password as %40 %2F %3F %23 %5B %5D"
        )
    options = dict(parse_qsl(match["query"] or "", keep_blank_values=True))
    from_password = itertools.dropwhile(lambda name: not name.endswith("password"), options)
    if not all(map(_OPTIONS.fullmatch, from_password)):
        raise Invalid("store must have any & in its password written as %26, and server settings before it")
    schema = options.pop("schema", "perdure")
    if not _SCHEMA.fullmatch(schema):
        raise Invalid(
            f"schema must be up to 40 lower-case letters, digits and underscores, "
            f"and not begin with a digit or pg_; got {schema!r}"
        )
    pooler = options.pop("pooler", "session").lower()
    if pooler not in ("session", "transaction"):
        raise Invalid(f"pooler must be session or transaction, not {pooler!r}")
    connect_timeout = _seconds(options, "connect_timeout", 10)
    command_timeout = _seconds(options, "command_timeout", 30)
    user = f"{match['user']}@" if match["user"] else ""
    # The driver quotes a login in its error if that has a character such as a full-width colon.
    login = quote(match["login"] or "", safe=string.punctuation)
    return Address(
        dsn=f"postgresql://{login}{match['place']}?{urlencode(options, quote_via=quote)}",
        shown=f"postgresql://{user}{match['place']}" + ("" if schema == "perdure" else f"?schema={schema}"),
        schema=schema,
        pooled=pooler == "transaction",
        tls_files={name: path for name, path in options.items() if name in _TLS_FILES and path},
        connect_timeout=connect_timeout,
        command_timeout=command_timeout,
    )


def _misplaces_password(url: re.Match[str]) -> bool:
    """A wrong separator leaves the password inside a part that messages show."""
    values = [value for name, value in parse_qsl(url["query"] or "") if not name.endswith("password")]
    return "%3a" in (url["user"] or "").lower() or any(map(_STRAY.search, [url["place"], *values]))


def _seconds(options: dict[str, str], name: str, default: float) -> float:
    given = options.pop(name, default)
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise Invalid(f"{name} must be a number of seconds above zero, not {given!r}")
    return seconds
