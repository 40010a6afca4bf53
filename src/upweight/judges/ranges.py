"""Telling the range that a rubric scores on from the other ranges in its prose."""

import re

NUMBER = r"-?\d+(?:\.\d+)?"

_GLOSS = r"(?: ?\([^()\n]*\))?"
_RANGE = re.compile(
    rf"(?<![\w.,$-])(?:from |(?P<between>between ))?(?P<first>{NUMBER}){_GLOSS}"
    r"(?: to |-to-| through | ?[-\u2013\u2014] ?|(?(between) and |(?!)))"
    rf"(?P<last>{NUMBER})(?![.,]?\d){_GLOSS}"
    rf"|(?<!\d )\bout of (?P<top>{NUMBER})(?![.,]?\d)"
)
_SCORING = re.compile(r"\b(?:(?:rat|scor|grad)(?:es?|ed|ings?)|scale|marks?|judge|give|assign)\b")
_SCALE_BEFORE = re.compile(r"\bscale(?: of|:)? \(?$")
_SCALE_AFTER = re.compile(r"[ -](?:point |rating |likert )?scale\b")
_NUMBERED = re.compile(r"\b(?:step|line|item|question|part|page|age)[sd]? $")
# Any other word after a range may be what it counts, as in "from 2 to 30 minutes".
_COUNTS_NOTHING = re.compile(
    r" *(?:$|[^\w -]|- )| (?:for|on|in|by|with|as|to|and|or|where|how|whether|based|according"
    r"|depending|using|considering|regarding|overall|inclusive|only|please|points|stars|marks)\b"
)


def named_range(rubric: str) -> tuple[float, float] | None:
    """The ends of the range that is most likely the scale. The first wins a tie."""
    found = _ranges(rubric)
    sure = [match for match in found if _evidence(match, is_alone=len(found) == 1) >= 2]
    return _ends(max(sure, key=_evidence)) if sure else None


def _ranges(rubric: str) -> list[re.Match[str]]:
    """Each is matched within its own sentence."""
    sentences = re.split(r"(?<=[.?!])\s|\n", re.sub(r"[*_`]", "", rubric.lower()))
    return [
        match
        for sentence in sentences
        for match in _RANGE.finditer(" ".join(sentence.split()))
        if len({*_ends(match)}) == 2
    ]


def _ends(match: re.Match[str]) -> tuple[float, float]:
    low, high = sorted((float(match["first"] or 0), float(match["last"] or match["top"])))
    return low, high


def _evidence(match: re.Match[str], is_alone: bool = True) -> int:
    """How many signs there are that a range is a scale."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    if _SCALE_BEFORE.search(before) or _SCALE_AFTER.match(after):
        return 4
    low, is_introduced = _ends(match)[0], match[0][0].isalpha()
    if low > 10 or _NUMBERED.search(before) or not _COUNTS_NOTHING.match(after):
        return 0
    if not (is_introduced or is_alone):  # It may be a band, as in "1-3 for poor, 4-7 for fair".
        return 0
    return match[0].startswith(("from", "between")) + (low <= 1) + bool(_SCORING.search(before))
