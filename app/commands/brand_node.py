"""Run the BRAND bridge as a node of a graph, which gives it its options. The supervisor starts this."""

import json
import logging
import shlex
import sys
from argparse import Namespace
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from app.commands import brand
from cortexserve.commandline import Parser
from cortexserve.errors import CortexServeError, InputError, as_flag

NODE = "cortexserve"


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--install", type=Path, metavar="MODULE", help=f"only write MODULE/nodes/{NODE}/{NODE}.bin")
    add("-n", "--nickname", help="the node's name in the graph")
    add("-i", "--redis-host", default="127.0.0.1")
    add("-p", "--redis-port", type=int, default=6379)
    add("-s", "--redis-socket", help="used in place of the host and port")


def run(options: Namespace) -> None:
    if find_spec("redis") is None:
        raise InputError("The bridge needs redis: run `pip install 'cortexserve[brand]'`.")
    if options.install:
        print(f"Wrote {_install(options.install)}.")
    elif options.nickname:
        _run_node(options)
    else:
        raise InputError("Give --install MODULE, and name the node in a graph for the supervisor to start.")


def _install(module: Path) -> Path:
    """The launcher names this Python, since the supervisor runs as root in an environment of its own."""
    path = module / "nodes" / NODE / f"{NODE}.bin"
    path.parent.mkdir(parents=True, exist_ok=True)
    # -P keeps a package named `app` in the supervisor's folder from being taken for ours.
    path.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m app.cli brand-node "$@"\n', "utf-8")
    path.chmod(0o755)
    return path


def _run_node(options: Namespace) -> None:
    import redis

    from cortexserve.brand.bridge import connect, newest_entry

    name, host = options.nickname, options.redis_host
    url = f"redis://{f'[{host}]' if ':' in host else host}:{options.redis_port}"
    if options.redis_socket:
        url = f"unix://{quote(str(Path(options.redis_socket).absolute()))}"
    with connect(url) as server:

        def post(stream: str, **fields: Any) -> None:
            with suppress(redis.RedisError):
                server.xadd(stream, dict(fields.items()))

        class Console(logging.StreamHandler):
            def emit(self, record: logging.LogRecord) -> None:
                super().emit(record)
                post("console_logging", message=self.format(record))

        _, graph = newest_entry(server, "supergraph_stream")
        handler, logger = Console(), logging.getLogger("cortexserve")
        label = name.replace("%", "%%")
        handler.setFormatter(logging.Formatter(f"%(asctime)s [{label}] %(levelname)s: %(message)s"))
        logger.addHandler(handler)
        try:
            parser = Parser(f"the parameters of {name}")
            brand.add_options(parser)
            bridge = parser.parse_args([*_flags(graph, name), f"--redis-url={url}"])
            post(f"{name}_state", code=0, status="initialized")
            brand.run(bridge)
        except CortexServeError as error:
            post("console_logging", message=f"[{name}] ERROR: {error.worded(as_flag)}")
            post(f"{name}_state", code=1, status="failed")
            raise
        finally:
            logger.removeHandler(handler)
        post(f"{name}_state", code=0, status="done")


def _flags(graph: dict[bytes, bytes], name: str) -> list[str]:
    """The node's parameters in the latest graph, as options of `cortexserve brand`."""
    try:
        parameters = dict(json.loads(graph[b"data"])["nodes"][name]["parameters"])
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"The supervisor has published no graph with parameters for the node {name}."
        ) from None
    parameters.pop("log", None)  # every BRAND node has it, and the bridge only ever warns
    return [
        as_flag(key, True) if value is True else f"{as_flag(key, True)}={value}"
        for key, value in parameters.items()
        if value is not None and value is not False
    ]
