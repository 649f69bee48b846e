"""What stops a command that talks to a server."""


class Problem(Exception):
    """`status` is the HTTP status, if the server answered with an error."""

    def __init__(self, cause: str, remedy: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.status = cause, remedy, status
