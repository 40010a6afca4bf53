"""PPO's estimate of the return at each answer token."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from upweight.data.records import Group
from upweight.models.adapters import trainable
from upweight.models.loading import build_beside
from upweight.models.policy import Policy, by_completion
from upweight.models.saving import save_model
from upweight.models.source import explained
from upweight.models.tensor_files import read_torch_file
from upweight.models.value_head import MARKER_FILE, ValueHead
from upweight.models.weights import unwrapped
from upweight.settings.stored import model_folder
from upweight.settings.train import TrainSettings
from upweight.vision.fusion import T5ForMultimodalGeneration, in_newer_layout

OWN_FOLDER = "critic"


class Critic:
    """A value head, on the policy's trunk or on a trunk of its own."""

    def __init__(self, trunk: Policy, shared: bool, head: ValueHead | None = None) -> None:
        self.trunk = trunk
        self.shared = shared
        as_published = not shared and isinstance(unwrapped(trunk.model), T5ForMultimodalGeneration)
        self.head = (head or ValueHead(_width(trunk), as_published)).to(trunk.hardware.device)

    @classmethod
    def starting_from(cls, policy: Policy, settings: TrainSettings) -> "Critic":
        """A critic that was saved with the model it starts from is continued."""
        if settings.critic.endswith(".pth"):
            return cls._imported(policy, settings)
        own_model = settings.critic not in ("shared", "separate")
        folder = Path(model_folder(settings.critic if own_model else settings.model))
        trunk = policy
        if settings.critic != "shared":
            folder = folder / OWN_FOLDER if (folder / OWN_FOLDER).is_dir() else folder
            base = None if own_model else settings.base_model
            beside = settings.model_copy(update={"model": str(folder), "base_model": base})
            trunk = build_beside(policy, beside, training=settings)
        head = ValueHead.load(folder, _width(trunk)) if (folder / MARKER_FILE).exists() else None
        return cls(trunk, trunk is policy, head)

    @classmethod
    def _imported(cls, policy: Policy, settings: TrainSettings) -> "Critic":
        """ARES's value_function.pth. It trains whole, since no base holds it for an adapter."""
        remedy = "Give --critic the value_function.pth that ARES saved with this model."
        with explained(f"the critic {settings.critic}", remedy):
            stored = read_torch_file(Path(settings.critic).expanduser())
            if not isinstance(stored, dict) or "v_head.2.weight" not in stored:
                raise ValueError("it holds no two-layer v_head")
            layers = {name: part for name, part in stored.items() if name.startswith("v_head.")}
            try:
                head = ValueHead.holding(layers, _width(policy))
            except RuntimeError as error:
                raise ValueError("its v_head does not fit the model") from error
        whole = settings.model_copy(update={"lora_rank": 0, "quantize": "none"})
        weights = {in_newer_layout(name): part for name, part in stored.items()}
        return cls(build_beside(policy, whole, whole, weights), shared=False, head=head)

    def save(self, beside: Path) -> None:
        folder = beside if self.shared else beside / OWN_FOLDER
        if not self.shared:
            save_model(self.trunk.model, self.trunk.codec.processor, folder)
        self.head.save(folder)

    def parameters(self) -> dict[str, nn.Parameter]:
        own = {} if self.shared else trainable(self.trunk.model)
        return {f"critic.{name}": weight for name, weight in (own | trainable(self.head)).items()}

    def values(self, groups: Sequence[Group]) -> Tensor:
        """[answers, tokens], from a forward pass of its own."""
        return by_completion(self.head(self.trunk.states(groups).hidden), groups)


def _width(trunk: Policy) -> int:
    return trunk.model.get_output_embeddings().weight.shape[1]
