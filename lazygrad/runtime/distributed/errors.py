"""The error of a job."""


class DistError(RuntimeError):
    """The ranks of a job have disagreed, or an exchange between them has failed."""
