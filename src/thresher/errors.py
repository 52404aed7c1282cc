"""The one error that bad input raises."""


class ThresherError(ValueError):
    """Bad input. The message is one line that names the value and, where there is one, the fix."""


def first_line(error: BaseException) -> str:
    """Other libraries' messages run over many lines; the first names the cause."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
