"""One exception tree for the client, the service and the commands."""

import copy
from collections.abc import Callable
from typing import Any, Self

Spelling = Callable[[str, Any], str]


def as_keyword(option: str, value: Any) -> str:
    """An option as Python takes it. A value in capitals stands for one of the user's own."""
    return f"{option}={value if str(value).isupper() else repr(value)}"


def as_parameter(option: str, value: Any) -> str:
    """An option as a query or a form takes it."""
    return f"{option}={str(value).lower() if isinstance(value, bool) else value}"


def as_flag(option: str, value: Any) -> str:
    """An option as a command takes it."""
    name = option.replace("_", "-")
    return f"--{name}" if value is True else f"--no-{name}" if value is False else f"--{name} {value}"


class CortexServeError(Exception):
    """A failure with a stable `code`, and a `detail` that names the cause and the remedy.

    If setting an `option` to a `value` settles it, `text` stops just short of that, as in "Calibrate again,
    or pass", and each interface ends the sentence in its own spelling. A list of values offers a choice.
    `places` say where the fault lies, outermost first, and `quote` is a sentence that shows the input; they
    are kept apart so that the service need not repeat private names. `fields` are further facts for
    programs, such as `expected`. The service answers with `status`.
    """

    code = "error"
    status = 500

    def __init__(
        self,
        text: str,
        code: str | None = None,
        *,
        option: str | None = None,
        value: Any = True,
        quote: str = "",
        **fields: Any,
    ) -> None:
        super().__init__(text)
        self.text, self.code, self.fields = text, code or self.code, fields
        self.option, self.value, self.quote = option, value, quote
        self.places: tuple[str, ...] = ()

    def at(self, *places: str) -> Self:
        """A copy with these `places`, and without the traceback, which would keep its frames' arrays."""
        placed = copy.copy(self)
        placed.places = places
        return placed

    def within(self, place: str) -> Self:
        return self.at(place, *self.places)

    def worded(self, spell: Spelling) -> str:
        text = self._placed_text()
        if self.option:
            values = self.value if isinstance(self.value, list) else [self.value]
            text += f" {' or '.join(spell(self.option, value) for value in values)}."
        return f"{text} {self.quote}" if self.quote else text

    def _placed_text(self) -> str:
        return ": ".join([*self.places, self.text])

    @property
    def detail(self) -> str:
        return self.worded(as_keyword)

    def __str__(self) -> str:
        return self.detail

    def as_json(self, spell: Spelling = as_parameter) -> dict[str, Any]:
        remedy = {"text": self._placed_text(), "option": self.option, "value": self.value}
        return {
            "code": self.code,
            "detail": self.worded(spell),
            **(remedy if self.option else {}),
            **self.fields,
        }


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


def from_json(status: int, fields: dict[str, Any]) -> CortexServeError:
    """The inverse of `as_json`, for an error that the service gave this status."""
    fields = dict(fields)
    detail = fields.pop("detail")
    return class_of(status)(fields.pop("text", detail), fields.pop("code"), **fields)


def class_of(status: int) -> type[CortexServeError]:
    if status in (502, 504):  # a proxy's words for a service that is away
        return UnavailableError
    for kind in CortexServeError.__subclasses__():
        if kind.status == status != CortexServeError.status:
            return kind
    return InputError if 400 <= status < 500 else CortexServeError
