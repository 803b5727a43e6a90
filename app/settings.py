"""The service's settings, from `CORTEXSERVE_*` variables or the flags of `cortexserve serve`."""

import re
from typing import Any

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from cortexserve.errors import InputError


def _default_database() -> str:
    return f"sqlite:///{user_data_path('cortexserve', appauthor=False) / 'cortexserve.db'}"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CORTEXSERVE_", env_ignore_empty=True, hide_input_in_errors=True
    )

    decoder: str = "linear"
    connectome: str = "networks"
    device: str = "auto"
    database_url: str = Field(default_factory=_default_database, repr=False)
    api_key: SecretStr | None = None
    proxy_authenticates: bool = False
    max_sessions: int = Field(4096, ge=1)
    idle_s: float = Field(600, gt=0, allow_inf_nan=False)
    max_lag_s: float = Field(0.5, gt=0, le=60)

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
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"CORTEXSERVE_{str(first['loc'][0]).upper()}: {first['msg']}.") from None
