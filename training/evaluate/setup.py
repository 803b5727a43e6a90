"""What evaluating, bundling and importing all begin with: a folder to fill, a decoder, a progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cortexserve.commandline import progress_bar
from cortexserve.errors import InputError
from models.emg.decoder import Decoder
from models.emg.decoders.loading import DecoderModel, TrainedDecoder


def check_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already and is not an empty folder: choose another --out.")


def model_of(decoder: Decoder) -> DecoderModel | None:
    """The checkpoint behind a decoder, if it has one."""
    return decoder.model if isinstance(decoder, TrainedDecoder) else None


@contextmanager
def decoding_progress() -> Iterator[tuple[Callable[[str, int | None], None], Callable[[int], None]]]:
    """Yields one function that starts a stage of so many bins, and one that counts bins as decoded.

    A log file gets one line a stage.
    """
    with progress_bar() as bar:

        def announce(stage: str, bins: int | None) -> None:
            if bar.disable and stage not in [task.description for task in bar.tasks]:
                bar.console.out(stage, highlight=False)
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(stage, total=bins)

        bar.add_task("Decoding", total=None)
        yield announce, lambda bins: bar.advance(bar.task_ids[0], bins)
