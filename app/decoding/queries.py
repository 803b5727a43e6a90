"""The query strings of the decoding routes."""

from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from cortexserve.wire import limits
from cortexserve.wire.decoding import NAME_PATTERN, Mode, check_name

SessionId = Annotated[
    str,
    AfterValidator(partial(check_name, "A session_id")),
    Field(json_schema_extra={"pattern": NAME_PATTERN}),
]
BinNumber = Annotated[int, Field(ge=0, le=limits.LAST_START, description="The number of the first bin")]


class SessionQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    session_id: SessionId
    decoder: str | None = Field(None, description="By default the session's own, or else the first served")


class CalibrateQuery(SessionQuery):
    force: bool = Field(False, description="Apply it whatever its problems")
    mode: Mode = Field("auto", description="Add the bins to the calibration in force, or replace it")
    dry_run: bool = Field(False, description="Only say what would happen")


class FeedbackQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    session_id: SessionId
    learn: bool = Field(False, description="Let the readout follow the feedback")


class LiveQuery(SessionQuery):
    on_gap: Literal["refuse", "continue"] = Field("refuse", description="What to do if bins are missing")
    reuse: bool = Field(False, description="Start even on a calibration over 12 hours old")
    uncalibrated: bool = Field(False, description="Decode with a checkpoint and no calibration")


class SocketQuery(LiveQuery):
    learn: bool = Field(False, description="Let the readout follow the feedback frames")


class DecodeQuery(LiveQuery):
    start: BinNumber | None = None
