"""`cortexserve serve`."""

from typing import Annotated

from typer import Option

from cortexserve.errors import InputError


def serve(
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    decoder: Annotated[str | None, Option(help="linear (default), a folder, or hf://owner/repo.")] = None,
    connectome: Annotated[
        str | None, Option(help="networks (default), a folder, or hf://owner/repo.")
    ] = None,
    device: Annotated[str | None, Option(help="auto (default), cpu or cuda:N.")] = None,
    database_url: Annotated[str | None, Option(help="SQLite in your data folder by default.")] = None,
    api_key: Annotated[
        str | None, Option(help="Other users can see flags: prefer CORTEXSERVE_API_KEY.")
    ] = None,
    proxy_authenticates: Annotated[
        bool, Option("--proxy-authenticates", help="Need no key: only an authenticating proxy can reach us.")
    ] = False,
    max_sessions: Annotated[int | None, Option(help="Sessions held in memory (4096).")] = None,
    idle_s: Annotated[
        float | None, Option(help="Seconds until an idle session loses its buffer (600).")
    ] = None,
    max_lag_s: Annotated[float | None, Option(help="The backlog at which bins are refused (0.5).")] = None,
) -> None:
    """Serve both models. Each option but --host and --port is also a CORTEXSERVE_* variable."""
    from app.http.access import is_loopback
    from app.settings import read_settings

    settings = read_settings(
        decoder=decoder,
        connectome=connectome,
        device=device,
        database_url=database_url,
        api_key=api_key,
        proxy_authenticates=proxy_authenticates or None,
        max_sessions=max_sessions,
        idle_s=idle_s,
        max_lag_s=max_lag_s,
    )
    if not (is_loopback(host) or settings.api_key or settings.proxy_authenticates):
        raise InputError(
            f"Other machines can reach {host}, so set an API key in CORTEXSERVE_API_KEY. If a proxy in front "
            "does the authentication, pass --proxy-authenticates."
        )

    from app.http.launcher import run_server

    run_server(settings, host, port)
