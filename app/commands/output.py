"""What the commands share. Results go to stdout; progress and warnings go to stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Option

JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON.")]
UrlOption = Annotated[
    str | None, Option(help="The service. CORTEXSERVE_URL by default, or else http://127.0.0.1:8000.")
]


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that moves a bar on by so many steps. Only a terminal shows the bar."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps: bar.advance(task, steps)
