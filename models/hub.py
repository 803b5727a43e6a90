"""Files to and from the Hugging Face Hub."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cortexserve.errors import CheckpointError
from cortexserve.files import replacing

logger = logging.getLogger(__name__)

PREFIX = "hf://"


def download(source: str, names: Sequence[str]) -> Path:
    """Fetch files of `hf://owner/repo[@revision]`, all from one commit, and return their folder."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    repository, _, revision = source.removeprefix(PREFIX).partition("@")
    # The cache moves a branch to its new commit before that has arrived, so we keep a reference of our own.
    last_whole = f"cortexserve/{revision or 'main'}"
    try:
        try:
            snapshot = _snapshot(repository, names, revision or None)
        except LocalEntryNotFoundError:  # the Hub is away, and the cache lacks a file
            with suppress(LocalEntryNotFoundError):
                snapshot = _snapshot(repository, names, last_whole, local_files_only=True)
                logger.warning("%s cannot be updated, so its commit %s is used.", source, snapshot.name)
                return snapshot
            raise
    except Exception as error:  # the Hub client raises classes of several HTTP libraries
        raise CheckpointError(
            f"Cannot fetch {source}: {_summary(error)} Check the name, revision, HF_TOKEN and network."
        ) from error
    if revision != snapshot.name:
        # The cache may be read-only.
        with suppress(OSError), replacing(snapshot.parents[1] / "refs" / last_whole) as scratch:
            scratch.write_bytes(snapshot.name.encode())
    return snapshot


def _snapshot(repository: str, names: Sequence[str], revision: str | None, **options: Any) -> Path:
    from huggingface_hub import hf_hub_download

    first = Path(hf_hub_download(repository, names[0], revision=revision, **options))
    snapshot = first.parents[names[0].count("/")]
    for name in names[1:]:
        hf_hub_download(repository, name, revision=snapshot.name, **options)
    return snapshot


def upload(folder: Path, names: Sequence[str], repository: str) -> str:
    """Commit files to a repository. A new one is private, since weights can reveal their training data."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        created = api.create_repo(repository.removeprefix(PREFIX), private=True, exist_ok=True)
        commit = api.upload_folder(repo_id=created.repo_id, folder_path=folder, allow_patterns=list(names))
    except Exception as error:
        raise CheckpointError(
            f"Cannot push to {repository}: {_summary(error)} The checkpoint is safe in {folder}."
        ) from error
    return f"{PREFIX}{created.repo_id}@{commit.oid}"


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") + "."
