"""The layers that turn a critic's states into values, and their file."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from upweight.errors import UserError
from upweight.runtime.versions import read_versioned

FORMAT_VERSION = 1
HEAD_FILE = "value_head.safetensors"
MARKER_FILE = "value_head.json"


class ValueHead(nn.Module):
    """Maps hidden states to values: one layer, or ARES's two. It starts by predicting zero."""

    def __init__(self, width: int, two_layers: bool) -> None:
        super().__init__()
        last = nn.Linear(2 * width if two_layers else width, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        first = [nn.Linear(width, 2 * width), nn.ReLU()] if two_layers else []
        self.v_head = nn.Sequential(*first, last)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor], width: int) -> "ValueHead":
        head = cls(width, two_layers="v_head.2.weight" in weights)
        head.load_state_dict(weights)
        return head

    @classmethod
    def load(cls, folder: Path, width: int) -> "ValueHead":
        remedy = f"Restore it, or remove {MARKER_FILE} to start a new one."
        read_versioned(folder / MARKER_FILE, FORMAT_VERSION, remedy)
        try:
            return cls.from_weights(load_file(folder / HEAD_FILE), width)
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise UserError(
                f"Cannot read the value head in {folder} ({error}). {remedy}"
            ) from error

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return self.v_head(hidden.float())[:, 0]

    def save(self, folder: Path) -> None:
        save_file(self.state_dict(), folder / HEAD_FILE)
        (folder / MARKER_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION}))
