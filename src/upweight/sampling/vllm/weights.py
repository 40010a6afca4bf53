"""Writing a policy's weights where its servers can read them."""

import re
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor

from upweight.models.layers.adapters import trainable
from upweight.models.policy import Policy
from upweight.models.storage.digests import weights_digest
from upweight.models.storage.saving import save_as_loaded
from upweight.runtime.cache import digest
from upweight.runtime.files import atomic
from upweight.runtime.processes import first_only, on_first
from upweight.runtime.shards import gathered, whole
from upweight.sampling.vllm.server import ServedWeights

_EXPORT = re.compile(r"[0-9a-f]{16}|\.[0-9a-f]{16}\.\d+\.partial")
"""The name of an export, whole or half written."""


class WeightExporter:
    """Keeps the latest weights in a subfolder of `folder`, and leaves all else there alone."""

    def __init__(self, policy: Policy, folder: Path) -> None:
        self._policy, self._folder = policy, folder.absolute()
        # Named after the folder, so that a resumed run can unload what a killed one left.
        self._owner = on_first(lambda: f"upweight-{digest(str(self._folder))[:8]}")
        self._starting: Path | None = None
        self.tied = [] if isinstance(policy.model, PeftModel) else _tied_head(policy.model)
        self.includes_frozen = False
        """Whether a model that is not being trained is exported too."""
        # Export the starting weights now, before a resumed run loads its checkpoint.
        if self.tied and (starting := self.export()):
            self._starting = starting.folder

    def export(self) -> ServedWeights | None:
        """None for a frozen model without an adapter, which the servers should have."""
        model = self._policy.model
        is_adapter = isinstance(model, PeftModel)
        own_weights = dict(model.named_parameters()) if self.includes_frozen else trainable(model)
        if not (weights := self._adapter() if is_adapter else own_weights):
            return None
        scales = model.active_peft_config.lora_alpha if is_adapter else None
        own = digest(weights_digest(weights), scales)[:16]
        folder = self._folder / on_first(lambda: own)

        def save() -> None:
            with atomic(folder) as scratch:
                if is_adapter:
                    model.save_pretrained(scratch, state_dict=weights, save_embedding_layers=False)
                else:
                    state = model.state_dict()
                    save_as_loaded(model, scratch, state | {k: state[k].clone() for k in self.tied})

        if not on_first(folder.is_dir):
            with gathered() if self._policy.hardware.sharded and not is_adapter else nullcontext():
                on_first(save)
        return ServedWeights(folder, self._owner, is_adapter, self._starting)

    @first_only
    def drop_all_but(self, kept: ServedWeights | None) -> None:
        for folder in self._exports():
            if not kept or folder not in (kept.folder, kept.starting):
                shutil.rmtree(folder)

    def remove(self) -> None:
        for folder in self._exports():
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            self._folder.rmdir()

    def _exports(self) -> list[Path]:
        return [folder for folder in self._folder.glob("*/") if _EXPORT.fullmatch(folder.name)]

    def _adapter(self) -> dict[str, Tensor]:
        named = self._policy.model.named_parameters()
        return {name: whole(weight.detach()).cpu() for name, weight in named if "lora_" in name}


def _tied_head(model: Any) -> list[str]:
    """A tied head's names. vLLM on a CPU keeps a copy, and reloads it only under that name."""
    head = model.get_output_embeddings()
    if head is None or head.weight is not model.get_input_embeddings().weight:
        return []
    return [f"{name}.weight" for name, module in model.named_modules() if module is head]
