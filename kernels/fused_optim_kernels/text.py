"""This keeps a name from acting on the terminal that shows it. Names can come from a checkpoint."""


def printable(text: str, keep: str = "") -> str:
    """Returns the text with its control characters, except those in `keep`, spelt out as Python does."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() or one in keep else repr(one)[1:-1] for one in text)


def printable_message(message: str) -> str:
    """Returns a warning's or an error's message, which may have several lines, as `printable` does."""
    return printable(message, keep="\n\t")


def make_printable(error: BaseException) -> None:
    """Does that to an error's own message, so that the error keeps its class and its traceback."""
    if (
        error.args
        and type(error.args[0]) is str
        and (shown := printable_message(error.args[0])) != error.args[0]
    ):
        error.args = (shown, *error.args[1:])
