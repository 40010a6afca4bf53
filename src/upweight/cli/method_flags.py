"""What `train --help` says about the methods."""

from collections import defaultdict

from upweight.methods.config import config_class
from upweight.methods.registry import refused_keys, registered


def method_notes() -> dict[str, str]:
    """For each flag that only some methods take: which, and their own defaults."""
    methods = registered().values()
    names = (name for method in methods for name in (method.name, *method.aliases))
    notes = {"method": f"One of: {', '.join(names)}."}
    for key in refused_keys(None) | {"rounds"}:
        by_default = defaultdict(list)
        for method in methods:
            if key in method.takes():
                by_default[method.defaults_for({}).get(key)].append(method.name)
        usual = (None, config_class().model_fields[key].default)
        listed = (", ".join(who) + f" ({it})" * (it not in usual) for it, who in by_default.items())
        notes[key] = f"For {'; '.join(listed)}."
    return notes
