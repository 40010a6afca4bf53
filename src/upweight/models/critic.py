"""PPO's estimate of the return at each completion token."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from upweight.data.records import Group
from upweight.engine.trained_tokens import TokenLayout
from upweight.models.build import build_auxiliary
from upweight.models.layers.adapters import trainable
from upweight.models.layers.fusion_t5 import T5ForMultimodalGeneration, in_newer_layout
from upweight.models.layers.value_head import MARKER_FILE, ValueHead
from upweight.models.policy import Policy
from upweight.models.storage.own_files import CRITIC_FOLDER
from upweight.models.storage.saving import save_model
from upweight.models.storage.source import explained
from upweight.models.storage.tensor_files import read_torch_file
from upweight.models.storage.weights import unwrapped
from upweight.settings.model import AdapterSettings, ModelSettings
from upweight.settings.sources import CriticSettings
from upweight.settings.stored import model_folder


class CriticModelSettings(CriticSettings, AdapterSettings, ModelSettings):
    """Which critic to load, and how."""


class Critic:
    """A value head, on the policy's backbone or on a backbone of its own."""

    def __init__(self, backbone: Policy, shared: bool, head: ValueHead | None = None) -> None:
        self.backbone = backbone
        self.shared = shared
        is_fusion = isinstance(unwrapped(backbone.model), T5ForMultimodalGeneration)
        head = head or ValueHead(_width(backbone), two_layers=is_fusion and not shared)
        self.head = head.to(backbone.hardware.device)

    @classmethod
    def starting_from(cls, policy: Policy, settings: CriticModelSettings) -> "Critic":
        """A critic that was saved with the model it starts from is continued."""
        if settings.critic.endswith(".pth"):
            return cls._imported(policy, settings)
        own_model = settings.critic not in ("shared", "separate")
        folder = Path(model_folder(settings.critic if own_model else settings.model))
        backbone = policy
        if settings.critic != "shared":
            folder = folder / CRITIC_FOLDER if (folder / CRITIC_FOLDER).is_dir() else folder
            base = None if own_model else settings.base_model
            loading = settings.model_copy(update={"model": str(folder), "base_model": base})
            backbone = build_auxiliary(policy, loading, training=settings)
        head = ValueHead.load(folder, _width(backbone)) if (folder / MARKER_FILE).exists() else None
        return cls(backbone, backbone is policy, head)

    @classmethod
    def _imported(cls, policy: Policy, settings: CriticModelSettings) -> "Critic":
        """ARES's value_function.pth. All its weights train, since an adapter would have no base."""
        remedy = "Give --critic the value_function.pth that ARES saved with this model."
        with explained(f"the critic {settings.critic}", remedy):
            stored = read_torch_file(Path(settings.critic).expanduser())
            if not isinstance(stored, dict) or "v_head.2.weight" not in stored:
                raise ValueError("it holds no two-layer v_head")
            layers = {name: part for name, part in stored.items() if name.startswith("v_head.")}
            try:
                head = ValueHead.from_weights(layers, _width(policy))
            except RuntimeError as error:
                raise ValueError("its v_head does not fit the model") from error
        full = settings.model_copy(update={"lora_rank": 0, "quantize": "none"})
        weights = {in_newer_layout(name): part for name, part in stored.items()}
        return cls(build_auxiliary(policy, full, full, weights), shared=False, head=head)

    def save(self, policy_folder: Path) -> None:
        folder = policy_folder if self.shared else policy_folder / CRITIC_FOLDER
        if not self.shared:
            save_model(self.backbone.model, self.backbone.codec.processor, folder)
        self.head.save(folder)

    def parameters(self) -> dict[str, nn.Parameter]:
        own = {} if self.shared else trainable(self.backbone.model)
        return {f"critic.{name}": weight for name, weight in (own | trainable(self.head)).items()}

    def values(self, groups: Sequence[Group]) -> Tensor:
        """[completions, tokens], from a forward pass of its own."""
        layout = TokenLayout(groups, self.backbone.hardware.device)
        return layout.by_completion(self.head(self.backbone.states(groups).hidden))


def _width(backbone: Policy) -> int:
    return backbone.model.get_output_embeddings().weight.shape[1]
