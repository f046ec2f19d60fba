"""Errors, as OpenAI's clients expect them."""

from typing import Any

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A refusal or a failure that the client is told of. `param` names the request's key at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def invalid(param: str, problem: str, code: str | None = None) -> ApiError:
    """Return the 400 for one of a request's keys."""
    return ApiError(400, f"{param}: {problem}", param=param, code=code)


def unsupported(param: str, reason: str) -> ApiError:
    """Return the 400 for a setting that cannot be honoured."""
    return invalid(param, reason, "unsupported_parameter")
