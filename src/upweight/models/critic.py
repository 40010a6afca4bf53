"""PPO's estimate of the return at each answer token."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from upweight.data.records import Group
from upweight.errors import UserError
from upweight.models.adapters import trainable
from upweight.models.loading import build_beside
from upweight.models.policy import Policy, by_answer
from upweight.models.saving import save_model
from upweight.settings.stored import model_folder
from upweight.settings.train import TrainSettings

FORMAT_VERSION = 1
HEAD_FILE = "value_head.safetensors"
MARKER_FILE = "value_head.json"
OWN_FOLDER = "critic"


class ValueHead(nn.Linear):
    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__(width, 1, device=device)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.float())[:, 0]

    def save(self, folder: Path) -> None:
        save_file(self.state_dict(), folder / HEAD_FILE)
        (folder / MARKER_FILE).write_text(json.dumps({"format_version": FORMAT_VERSION}))

    def load(self, folder: Path) -> None:
        try:
            if json.loads((folder / MARKER_FILE).read_bytes())["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer upweight wrote it")
            self.load_state_dict(load_file(folder / HEAD_FILE))
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(
                f"Cannot read the value head in {folder} ({error}). "
                f"Restore it, or remove {MARKER_FILE} to start a new one."
            ) from error


class Critic:
    """A value head, on the policy's trunk or on a trunk of its own."""

    def __init__(self, trunk: Policy, shared: bool) -> None:
        self.trunk = trunk
        self.shared = shared
        width = trunk.model.get_output_embeddings().weight.shape[1]
        self.head = ValueHead(width, trunk.hardware.device)

    @classmethod
    def starting_from(cls, policy: Policy, settings: TrainSettings) -> "Critic":
        """A critic that was saved with the model it starts from is continued."""
        own_model = settings.critic not in ("shared", "separate")
        folder = Path(model_folder(settings.critic if own_model else settings.model))
        if settings.critic == "shared":
            critic = cls(policy, shared=True)
        else:
            folder = folder / OWN_FOLDER if (folder / OWN_FOLDER).is_dir() else folder
            base = None if own_model else settings.base_model
            beside = settings.model_copy(update={"model": str(folder), "base_model": base})
            critic = cls(build_beside(policy, beside, training=settings), shared=False)
        if (folder / MARKER_FILE).exists():
            critic.head.load(folder)
        return critic

    def save(self, beside: Path) -> None:
        folder = beside if self.shared else beside / OWN_FOLDER
        if not self.shared:
            save_model(self.trunk.model, self.trunk.tokenizer, folder)
        self.head.save(folder)

    def parameters(self) -> dict[str, nn.Parameter]:
        own = {} if self.shared else trainable(self.trunk.model)
        return {f"critic.{name}": weight for name, weight in (own | trainable(self.head)).items()}

    def values(self, groups: Sequence[Group]) -> Tensor:
        """[answers, tokens], from a forward pass of its own."""
        return by_answer(self.head(self.trunk.states(groups).hidden), groups)
