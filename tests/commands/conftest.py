from using import base, shell, trained  # noqa: F401
