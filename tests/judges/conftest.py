from judging import mock, own_cache  # noqa: F401
from using import base, shell  # noqa: F401
