"""The one error that bad input raises."""


class ThresherError(ValueError):
    """Bad input. The message is one line that names the value and, where there is one, the fix."""
