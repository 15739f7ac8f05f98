"""Errors in the form that OpenAI's clients read."""

import contextlib
from collections.abc import Iterator
from typing import Any


class ApiError(RuntimeError):
    """`param` is the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        message = str(self) if self.param is None else f"{self.param}: {self}"
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Makes a 400 of the errors with which the library refuses bad input."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ApiError(str(error), param) from None
