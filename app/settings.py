"""The service's settings, from `CORTEXSERVE_*` variables or the flags of `cortexserve serve`."""

import re
from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from cortexserve.errors import InputError, as_flag
from cortexserve.wire.decoding import check_name


def _default_database() -> str:
    return f"sqlite:///{user_data_path('cortexserve', appauthor=False) / 'cortexserve.db'}"


def _named(text: str) -> tuple[str | None, str]:
    name, equals, source = (part.strip() for part in text.partition("="))
    if not equals or "/" in name or Path(text).expanduser().is_dir():
        return None, text
    return check_name("A decoder's name", name), source


def _is_folder(text: str) -> bool:
    return any(Path(source).expanduser().is_dir() for source in (text, text.partition("=")[2] or text))


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CORTEXSERVE_", env_ignore_empty=True, hide_input_in_errors=True
    )

    decoder: Annotated[list[str], NoDecode] = ["linear"]
    connectome: str = "networks"
    device: str = "auto"
    database_url: str = Field(default_factory=_default_database, repr=False)
    record: Path | None = None
    api_key: SecretStr | None = None
    proxy_authenticates: bool = False
    max_sessions: int = Field(4096, ge=1)
    idle_s: float = Field(600, gt=0, allow_inf_nan=False)
    max_lag_s: float = Field(0.5, gt=0, le=60)

    @field_validator("decoder", mode="before")
    @classmethod
    def _one_by_one(cls, given: str | Path | list[str]) -> list[str]:
        """Commas separate decoders, unless they are part of a folder's name."""
        texts = given if isinstance(given, list) else [str(given)]
        parts = [part for text in texts for part in ([text] if _is_folder(text) else text.split(","))]
        if not all(part.strip() for part in parts):
            raise ValueError("each decoder is SOURCE or NAME=SOURCE")
        return [part.strip() for part in parts]

    def decoder_sources(self) -> list[tuple[str | None, str]]:
        """Each decoder's name, if it was given one, and its source."""
        return [_named(text) for text in self.decoder]

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        """A key read from a file often ends in a line break, which no client could send."""
        if key is None:
            return None
        text = key.get_secret_value().strip()
        if not re.fullmatch(r"[ -~]+", text):
            raise ValueError("it must be one or more printable ASCII characters")
        return SecretStr(text)


def read_settings(**flags: Any) -> Settings:
    """The environment's settings, overridden by the flags that are not None."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = as_flag(name, True) if name in given else f"CORTEXSERVE_{name.upper()}"
        raise InputError(f"{source}: {first['msg']}.") from None
