"""The query strings of the decoding routes."""

from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from cortexserve.wire import limits
from cortexserve.wire.decoding import NAME_PATTERN, check_name

SessionId = Annotated[
    str,
    AfterValidator(partial(check_name, "A session_id")),
    Field(examples=["example"], json_schema_extra={"pattern": NAME_PATTERN}),
]
BinNumber = Annotated[int, Field(ge=0, le=limits.LAST_START, description="The number of the first bin")]


class SessionQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    session_id: SessionId
    decoder: str | None = Field(None, description="By default the session's own, or else the first served")


class CalibrateQuery(SessionQuery):
    force: bool = Field(False, description="Apply it even if r2_after is not above zero")


class LiveQuery(SessionQuery):
    on_gap: Literal["refuse", "continue"] = Field("refuse", description="What to do if bins are missing")
    reuse: bool = Field(False, description="Start even on a calibration over 12 hours old")


class DecodeQuery(LiveQuery):
    start: BinNumber | None = None
