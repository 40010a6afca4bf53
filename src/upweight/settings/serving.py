"""Sampling and scoring on vLLM servers."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from upweight.runtime.keys import holds_key
from upweight.settings.base import Location, Rules, Settings, Several

VLLM = "vllm:"
KEY_VARIABLE = "VLLM_API_KEY"
SIGNED = "weights-"
"""With their signature, a second name under which `serve` offers a folder's weights."""
LOOPBACK = ("localhost", "127.0.0.1", "::1")
USUAL_SAMPLING_GAP = 0.15


def server_urls(address: str) -> list[str]:
    """The URLs in vllm:URL or vllm:URL,URL, each without a closing /v1."""
    urls = [part.strip().removeprefix(VLLM) for part in address.split(",")]
    for url in urls:  # No message repeats the address, which may hold a secret.
        try:
            parts = urlsplit(url)
            is_server = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_server = False
        if not (is_server and address.startswith(VLLM)):
            raise ValueError("name a server as in vllm:http://localhost:8000.")
        if "@" in url or parts.query or parts.fragment or holds_key(parts.path):
            raise ValueError(
                "a server's URL is saved and logged, so it may hold no password, key or query. "
                f"Put the key in the environment variable {KEY_VARIABLE}."
            )
    return [url.rstrip("/").removesuffix("/v1") for url in urls]


def _servers(addresses: list[str]) -> list[str]:
    if addresses == ["local"]:
        return []
    return [*dict.fromkeys(VLLM + url for one in addresses for url in server_urls(one))]


def _model_or_server(teacher: str) -> str:
    if teacher.startswith((VLLM, "http://", "https://")):
        server_urls(teacher)
    return teacher


class GeneratorSettings(Settings):
    """Where answers are sampled."""

    generator: Annotated[Several[str], AfterValidator(_servers)] = []
    """vllm:URL samples on a vLLM server, and several share the load. Default: local."""
    server_timeout: PositiveFloat = 600.0
    """Seconds to wait for a vLLM server's reply."""
    server_retries: NonNegativeInt = 10
    """How often to try again when no server answers. The pauses double from 1 s to 30 s."""
    server_concurrency: PositiveInt = 128
    """The most prompts that wait on one server at once."""
    max_sampling_gap: PositiveFloat = USUAL_SAMPLING_GAP
    """Stop if a server's log-probs are further than this from the model's, in nats a token."""

    def generator_rules(self, beams: int, repetition_penalty: float, temperature: float) -> Rules:
        return [
            (
                self.generator and (beams > 1 or repetition_penalty != 1),
                "vLLM's --beams and --repetition-penalty are not upweight's, and would give other "
                "answers. Leave them out, or use --generator local.",
            ),
            (
                self.generator and temperature > 2,
                "vLLM samples at a temperature of at most 2. Lower it, or use --generator local.",
            ),
        ]


class TeacherSettings(Settings):
    """The model that a student imitates."""

    teacher: Annotated[Location, AfterValidator(_model_or_server)] | None = None
    """A model with the student's vocabulary, or vllm:URL of a server without --enable-lora.
    In bfloat16 or on a server, one within 0.09 nats a token of the student teaches nothing."""

    @property
    def local_teacher(self) -> str | None:
        return None if (self.teacher or "").startswith(VLLM) else self.teacher


class ServeSettings(Settings):
    """What `serve` takes."""

    model: Location
    """A hub id, a folder, a PEFT adapter or a run folder. An adapter's base model is served."""
    base_model: Location | None = None
    """The model under an adapter, in place of the one that the adapter names."""
    lora_rank: Annotated[int, Field(ge=0, le=512)] | None = None
    """As in the run to come. 0 is for all weights, or a teacher. Default: 16, or the adapter's."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Whoever can reach it can change the server's weights."""
    port: Annotated[int, Field(gt=0, lt=2**16)] = 8000
    """The port to listen on."""
    python: Location | None = None
    """The interpreter of an environment that has vLLM. Default: the vllm command on the PATH."""
    trust_remote_code: bool = False
    """Allow the model to run its own Python code."""
    dry_run: bool = False
    """Print the command, and do not start it."""
