"""Files to and from the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from cortexserve.errors import CheckpointError

PREFIX = "hf://"


def download(source: str, names: Sequence[str]) -> Path:
    """Fetch files of `hf://owner/repo[@revision]`, all from one commit, and return their folder."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = source.removeprefix(PREFIX).partition("@")
    try:
        first = Path(hf_hub_download(repository, names[0], revision=revision or None))
        snapshot = first.parents[names[0].count("/")]
        for name in names[1:]:
            hf_hub_download(repository, name, revision=snapshot.name)
    except Exception as error:  # the Hub client raises classes of several HTTP libraries
        raise CheckpointError(
            f"Cannot fetch {source}: {_summary(error)} Check the name, revision, HF_TOKEN and network."
        ) from error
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
