"""What the proxy's file must agree on with the service."""

import re

from app.http.launcher import KEEP_ALIVE_S
from cortexserve.wire import limits
from tests.support.nginx import SHIPPED


def test_the_proxy_takes_the_bodies_that_the_service_takes():
    megabytes = limits.BINARY_BYTES // limits.MIB
    assert f"client_max_body_size {megabytes}m;" in SHIPPED and f"limit of {megabytes} MiB" in SHIPPED


def test_the_proxy_drops_an_idle_connection_before_the_service_does():
    (seconds,) = re.findall(r"upstream \w+ {[^}]*keepalive_timeout (\d+)s", SHIPPED)
    assert int(seconds) < KEEP_ALIVE_S
