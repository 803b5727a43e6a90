"""Serve both models. Each option but --host and --port is also a CORTEXSERVE_* variable."""

from argparse import Namespace

from cortexserve.commandline import Parser, between
from cortexserve.errors import InputError


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any address but loopback needs an API key")
    add("--port", type=between(0, 65535), default=8000, help="8000 by default")
    add(
        "--decoder",
        action="append",
        metavar="[NAME=]SOURCE",
        help="linear (default), a folder, or hf://owner/repo; repeat it for several, the default first",
    )
    add("--connectome", help="networks (default), a folder, or hf://owner/repo")
    add("--device", help="auto (default), cpu or cuda[:N]")
    add("--database-url", help="SQLite in your data folder by default")
    add("--record", metavar="FOLDER", help="keep every session there as a recording; off by default")
    add("--api-key", help="other users can see flags: prefer CORTEXSERVE_API_KEY")
    add(
        "--proxy-authenticates",
        action="store_const",
        const=True,
        help="need no key: only an authenticating proxy can reach the service",
    )
    add("--max-sessions", type=int, help="sessions held in memory (4096)")
    add("--idle-s", type=float, help="seconds until an idle session loses its buffer (600)")
    add("--max-lag-s", type=float, help="the backlog at which bins are refused (0.5)")


def run(options: Namespace) -> None:
    from app.http.access import is_loopback
    from app.settings import read_settings

    flags = dict(vars(options))
    host, port = flags.pop("host"), flags.pop("port")
    settings = read_settings(**flags)
    if not (is_loopback(host) or settings.api_key or settings.proxy_authenticates):
        raise InputError(
            f"Other machines can reach {host}, so set an API key in CORTEXSERVE_API_KEY. If a proxy in front "
            "does the authentication, pass --proxy-authenticates."
        )

    from app import workers

    workers.prepare()
    from app.main import serve

    serve(settings, host, port)
