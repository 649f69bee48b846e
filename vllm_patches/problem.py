"""What stops a command that talks to a server."""

GIVE_VLLMS_ADDRESS = "Give the address of `vllm serve` itself, not that of a gateway or another service."


class Problem(Exception):
    """`status` is the HTTP status, if the server answered with an error."""

    def __init__(self, cause: str, remedy: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.status = cause, remedy, status
