"""What a judge has spent, and whether it may spend more."""

import json
from collections import Counter
from pathlib import Path

from upweight.errors import UserError
from upweight.judges.records import FORMAT_VERSION
from upweight.judges.replies import json_objects
from upweight.runtime.files import writing
from upweight.runtime.versions import check_version
from upweight.settings.judges import JudgeSettings

_COUNTS = ("calls", "tokens", "failed", "reused")


class Meter:
    """Counts a judge's calls and tokens against its budget. A ledger file keeps the counts."""

    def __init__(self, settings: JudgeSettings, ledger: Path | None = None) -> None:
        self._settings = settings
        self._ledger = ledger
        self.counts = Counter(dict.fromkeys(_COUNTS, 0))
        if ledger and ledger.is_file():
            for entry, _, _ in json_objects(ledger.read_text(errors="replace")):
                check_version(entry, FORMAT_VERSION, ledger)
                self.counts.update({name: entry.get(name, 0) for name in _COUNTS})

    def add(self, **counts: int) -> None:
        self.counts.update(counts)
        if self._ledger:
            self._ledger.parent.mkdir(parents=True, exist_ok=True)
            with writing(self._ledger), self._ledger.open("a") as file:
                file.write(json.dumps({"format_version": FORMAT_VERSION, **counts}) + "\n")

    def allows(self, waiting: int) -> bool:
        """Whether one more call may start, while so many are under way."""
        calls, tokens = self._settings.judge_max_calls, self._settings.judge_max_tokens
        has_calls = calls is None or self.counts["calls"] + waiting < calls
        return has_calls and (tokens is None or self.counts["tokens"] < tokens)

    def spent(self) -> UserError:
        calls = self._settings.judge_max_calls
        unit = "calls" if calls is not None and self.counts["calls"] >= calls else "tokens"
        return UserError(
            f"The judge's budget is spent ({self}). Its replies so far are kept. "
            f"Raise --judge-max-{unit} to go on."
        )

    def __str__(self) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in self.counts.items())
