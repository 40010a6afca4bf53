"""What `train --help` says about the methods."""

from collections import defaultdict

from upweight.methods.config import config_class
from upweight.methods.registry import refused_keys, registered

_FEW = 5


def method_notes() -> dict[str, str]:
    """For each flag that only some methods take: which, if they are few, and their own defaults."""
    methods = registered().values()
    names = sorted(name for method in methods for name in (method.name, *method.aliases))
    notes = {"method": f"One of: {', '.join(names)}."}
    for key in refused_keys(None):
        takers = [method for method in methods if key in method.takes()]
        by_default = defaultdict(list)
        for method in takers:
            by_default[method.defaults_for({}).get(key)].append(method.name)
        usual = None, config_class().model_fields[key].default
        own = sorted(
            (it for it in by_default if it not in usual), key=lambda it: len(by_default[it])
        )
        listed = [f"{it} for {', '.join(by_default[it])}" for it in own]
        if listed and len(own) == len(by_default):
            listed[-1] = f"otherwise {own[-1]}"
        only = f"For {', '.join(method.name for method in takers)}. " * (len(takers) <= _FEW)
        notes[key] = only + f"By method: {'; '.join(listed)}." * bool(listed)
    return notes
