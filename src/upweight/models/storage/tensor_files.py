"""Reading the .pth files that others publish."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import torch


def read_torch_file(path: Path) -> Any:
    """Tensors only, never code. Mapped into memory, unless torch's oldest format forbids it."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except (UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise ValueError("it is damaged, or holds more than tensors") from error
