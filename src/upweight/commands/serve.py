"""`serve`: a vLLM server, set up as `--generator` needs it."""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from upweight.errors import UserError
from upweight.settings.model import ModelSettings
from upweight.settings.serving import KEY_VARIABLE, LOOPBACK, SIGNED, ServeSettings

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""What vLLM takes as --max-lora-rank."""
_DATA_PARALLEL = re.compile(r"(--data[-_]parallel[-_]size|-dp)(=|$)")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SECRET_FLAGS = {"--api-key": KEY_VARIABLE, "--hf-token": "HF_TOKEN"}

log = logging.getLogger(__name__)


def serve(settings: ServeSettings, vllm_flags: Sequence[str] = ()) -> None:
    """Become the server, or with `dry_run` print its command."""
    variables, words = _command(settings)
    if "--enable-lora" in words and any(map(_DATA_PARALLEL.match, vllm_flags)):
        words += ["--api-server-count", "1"]  # Several front ends cannot load adapters.
    words += vllm_flags
    line = " ".join([*(f"{name}={value}" for name, value in variables.items()), *_shown(words)])
    if settings.dry_run:
        print(line)
        return
    if not (program := shutil.which(words[0])):
        raise UserError(
            f"There is no program {words[0]}. Install vLLM, name its environment's interpreter "
            f"with --python, or run this where it is installed:\n{line}"
        )
    if "VLLM_SERVER_DEV_MODE" in variables and settings.host not in LOOPBACK:
        log.warning("Whoever reaches %s controls this server, even without its key.", settings.host)
    log.info("%s\nUse it with --generator vllm:http://%s:%d", line, settings.host, settings.port)
    os.execve(program, words, {**os.environ, **variables})


def _shown(words: Sequence[str]) -> Iterator[str]:
    """Quoted for a shell, with a variable that must be set in place of each key."""
    variable = None
    for word in words:
        if word.startswith("--"):
            flag = word.partition("=")[0]
            variable = _SECRET_FLAGS.get(flag.replace("_", "-"))
            yield f'{flag} "${{{variable}:?}}"' if variable else shlex.quote(word)
        elif not variable or re.fullmatch(r"-[a-zA-Z]{1,3}\d?", word):
            variable = None
            yield shlex.quote(word)


def _command(settings: ServeSettings) -> tuple[dict[str, str], list[str]]:
    # These import torch.
    from upweight.models.layers.adapters import DEFAULT_RANK
    from upweight.models.storage.signature import signature
    from upweight.models.storage.source import ModelSource, read_json
    from upweight.sampling.vllm.generator import require_lora_support

    named = settings.model_dump(include={"model", "base_model", "trust_remote_code"})
    source, rank = ModelSource.find(ModelSettings.parse(named)), settings.lora_rank
    if rank == 0 and source.adapter:
        raise UserError(
            f"With --lora-rank 0 the server would hold {source.base} without the adapter "
            f"{settings.model}. Serve a merged copy (upweight export --merge), or name that base."
        )
    has_experts = any(getattr(source.config.get_text_config(), key, 0) for key in _EXPERT_COUNTS)
    if rank is None and source.adapter:
        adapter = read_json(source.adapter, "adapter_config.json")
        rank = max([adapter.get("r", DEFAULT_RANK), *(adapter.get("rank_pattern") or {}).values()])
    else:  # The experts' gate and up projections are one weight, with the rank of both.
        rank = (DEFAULT_RANK if rank is None else rank) * (2 if has_experts else 1)
    words = ["vllm", "serve", source.base]
    if settings.python:
        python = os.path.expanduser(settings.python)  # noqa: PTH111 (keeps a leading ./)
        words = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", source.base]
    words += ["--host", settings.host, "--port", str(settings.port)]
    if Path(source.base).is_dir():  # Its weights may be replaced while the server runs.
        words += ["--served-model-name", source.base, SIGNED + signature(source.base)]
    # By default vLLM applies the checkpoint's own sampling settings, and reports log-probs from
    # before the temperature.
    words += ["--generation-config", "vllm", "--logprobs-mode", "processed_logprobs"]
    words += ["--trust-remote-code"] * settings.trust_remote_code
    variables = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    if settings.host in LOOPBACK and "VLLM_HOST_IP" not in os.environ:
        variables["VLLM_HOST_IP"] = "127.0.0.1"  # Where its workers listen for each other.
    if not rank:
        return variables | {"VLLM_SERVER_DEV_MODE": "1"}, words
    require_lora_support(source.config)
    largest = next((size for size in _RANKS if size >= rank), _RANKS[-1])
    words += ["--enable-lora", "--max-lora-rank", str(largest)]
    words += ["--enable-mixed-moe-lora-format"] * has_experts
    return variables | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}, words
