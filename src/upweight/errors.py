"""The errors that users see."""


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class OutOfStep(RuntimeError):
    """The processes of a run can no longer work together, so each must end without saving."""
