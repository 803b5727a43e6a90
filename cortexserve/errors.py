"""One exception tree for the client, the service and the commands."""

from typing import Any


class CortexServeError(Exception):
    """A failure with a stable `code` and a `detail` that names the cause and the remedy.

    `fields` are further facts for programs, such as `expected`. The service answers with `status`.
    """

    code = "error"
    status = 500

    def __init__(self, detail: str, code: str | None = None, **fields: Any) -> None:
        super().__init__(detail)
        self.detail = detail
        self.code = code or self.code
        self.fields = fields

    def as_json(self) -> dict[str, Any]:
        return {"code": self.code, "detail": self.detail, **self.fields}


class InputError(CortexServeError):
    """A request, file or option cannot be used as it is."""

    code = "invalid_input"
    status = 422


class AuthenticationError(CortexServeError):
    """The API key is missing or wrong."""

    code = "unauthorized"
    status = 401


class ForbiddenError(CortexServeError):
    """The request comes from a machine or a page that the service does not answer."""

    code = "forbidden"
    status = 403


class NotFoundError(CortexServeError):
    """There is no such session, calibration or route."""

    code = "not_found"
    status = 404


class ConflictError(CortexServeError):
    """The request does not fit the session's present state."""

    code = "conflict"
    status = 409


class LimitError(CortexServeError):
    """The input is past a stated limit."""

    code = "too_large"
    status = 413


class OverloadedError(CortexServeError):
    """The service has more work than it can do in time. Nothing changed; try again."""

    code = "overloaded"
    status = 429


class UnavailableError(CortexServeError):
    """The service or its database cannot be reached."""

    code = "unavailable"
    status = 503


class CheckpointError(CortexServeError):
    """A checkpoint cannot be found, read or written."""

    code = "bad_checkpoint"


class TrainingError(CortexServeError):
    """A training run cannot start or go on."""

    code = "training_failed"
