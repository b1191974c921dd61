"""The error that the command line prints without a traceback."""


class UserError(ValueError):
    """A mistake in a setting or a file. The message names it and says how to fix it."""
