"""Which weights a server holds. Log-probs alone cannot tell a little training from rounding."""

from pathlib import Path

from peft import PeftModel

from upweight.errors import UserError
from upweight.models.policy import Policy
from upweight.models.storage.signature import signature
from upweight.sampling.vllm.pool import ServerPool
from upweight.sampling.vllm.server import VLLMServer
from upweight.settings.serving import SIGNED, VLLM, GeneratorSettings


def was_started_with(server: VLLMServer, base: str) -> bool:
    """By the signature that `serve` gives a folder, or by the name of a model on the hub."""
    if server.signed_name:
        return server.signed_name == SIGNED + signature(base)
    return server.root == base and not Path(base).is_dir()


def names_copy_of(server: VLLMServer, base: str) -> bool:
    """Whether its folder now holds these weights. It may have held others when it started."""
    is_folder = not server.signed_name and Path(server.root).is_dir()
    return is_folder and signature(server.root) == signature(base)


def require_one_teacher(pool: ServerPool, student: Policy, settings: GeneratorSettings) -> None:
    """The servers must all hold the same model, and keep it."""
    if len({server.signed_name or server.root for server in pool.servers}) > 1:
        held = ", ".join(f"{server.url} has {server.served}" for server in pool.servers)
        raise UserError(f"The teacher's servers differ: {held}. Start them all with one model.")
    shared = [server.url for server in pool.servers if VLLM + server.url in settings.generator]
    if shared and not isinstance(student.model, PeftModel):
        raise UserError(
            f"The student's weights would replace the teacher's on {shared[0]}. "
            "Give --generator and --teacher a server each."
        )
