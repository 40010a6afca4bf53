"""What the fork server does once, so that each process that forks from it need not."""

import gc
import inspect
from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from upweight import api  # noqa: F401
from upweight.commands import trainer  # noqa: F401
from upweight.evaluation.report import _environment
from upweight.methods.config import config_class
from upweight.methods.registry import registered

for name in ("peft.tuners.lora.bnb", "scipy.stats", "sklearn.linear_model"):
    import_module(name)
for name in ("gpt2", "llama", "t5"):
    import_module(f"transformers.models.{name}.modeling_{name}")

# Each of these fills a cache whose contents are the same in every process.
get_checkpoint_conversion_mapping("gpt2")
inspect.stack()
for method in (None, *registered().values()):
    config_class(method).model_rebuild()
for name in _environment().list_templates(["jinja"]):
    _environment().get_template(name)

gc.freeze()  # A collection in a fork would touch, and so copy, every page of these.
