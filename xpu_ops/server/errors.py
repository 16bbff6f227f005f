"""What a client is told when its request fails."""

from typing import Any


class RequestError(ValueError):
    """`field` is the request's field that is at fault, if one is."""

    def __init__(self, field: str | None, problem: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field, self.problem, self.status, self.code = field, problem, status, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}}


def too_long(field: str, context: int, length: str) -> RequestError:
    """In the words that clients look for, to shorten a conversation."""
    problem = f"this model's maximum context length is {context} tokens, and the prompt has {length}"
    return RequestError(field, problem, code="context_length_exceeded")
