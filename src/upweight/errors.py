"""The errors that users see."""


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""
