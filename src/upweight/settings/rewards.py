"""Which rewards to call."""

import difflib
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_serializer, model_validator

from upweight.runtime.user_code import UNSAVED
from upweight.settings.base import Data, JsonLinesFile, Location, Settings, Several, anchored
from upweight.settings.data import ReadSettings
from upweight.settings.judges import JudgeSettings, RubricText, anchored_judge, backend_of

_ALWAYS = ("use", "name", "weight", "train", "sentences", "neutral")
_MODEL = ("model", "template", "pair_template", "max_tokens", "dtype")
_CLASSIFIER = (*_MODEL, "label", "output")
CLASSIFIERS = (
    *("fluency", "depth", "updown", "faithdial", "safe"),
    *("sentiment", "doc_nli_score", "p_valid_model", "hh"),
)
NEEDS_GOLD = ("exact_match", "token_f1", "numeric", "math", "choice")
_BUILT_IN_OPTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(CLASSIFIERS, _CLASSIFIER),
    **dict.fromkeys(NEEDS_GOLD, ("column",)),
    "math": ("column", "timeout"),
    "text_sim": _MODEL,
    "tfidf": ("corpus", "min_terms"),
    "regex": ("pattern",),
    "length": ("unit", "target"),
    "environment": (),
}
_OPTIONS = {
    **_BUILT_IN_OPTIONS,
    "hf": _CLASSIFIER[1:],
    "function": ("cache", "optional"),
    "judge": ("rubric", "rank", "column", "model", "max_tokens", "dtype"),
}

REWARD_SECONDS = 600.0

Text = Annotated[str, Field(min_length=1)]


class RewardSpec(Settings):
    """One reward. Given as a callable, a mapping, or a string: `USE,option=value,...`."""

    use: str | Callable[..., Any]
    """hf:MODEL[:LABEL], FILE.py:FUNCTION, judge:JUDGE, a built-in's name, or a Python callable."""
    name: Text
    """What logs call it. Default: the name of the built-in, the function or the model."""
    weight: float = 1.0
    """Its factor in the total."""
    train: bool = True
    """False reports it and leaves it out of the total."""
    sentences: bool = False
    """Score each sentence of an answer by itself."""
    neutral: float = 0.5
    """The sentence score that is neither rewarded nor punished."""
    model: Location | None = None
    """A model in place of a built-in's own, or of --judge-model."""
    label: str | int | None = None
    """The class to score, by name or index."""
    output: Literal["probability", "logit"] | None = None
    """Default: the logit of an hf: model that has only one, and otherwise a probability."""
    template: Text | None = None
    """What the model reads. Takes {prompt}, {completion}, {eos} and any {column}."""
    pair_template: Text | None = None
    """The second text, for a model that reads a pair."""
    max_tokens: PositiveInt | None = None
    """Default: the model's limit."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The precision of the model's weights."""
    column: Text | None = None
    """The column that holds the right answers. Default: the data's own answers."""
    timeout: Annotated[float, Field(gt=0, le=3600)] = 5.0
    """The seconds that math may spend on one answer."""
    corpus: Location | None = None
    """The data or text file on which tfidf is fitted. Default: the training answers."""
    min_terms: PositiveInt = 5
    """tfidf scales down answers with fewer distinct terms."""
    pattern: Text | None = None
    """The regular expression to search for."""
    unit: Literal["words", "characters"] = "words"
    """What length counts."""
    target: PositiveInt | None = None
    """The length that scores 1. Default: the count itself is the score."""
    rubric: RubricText | None = None
    """What a judge looks for: a text, a file or a shipped rubric's name."""
    rank: bool = False
    """A judge scores a prompt's answers against each other, in one call."""
    cache: bool = False
    """Keep a function's scores until its file, or a module of yours that it imports, changes."""
    optional: bool = False
    """A function's None means "does not apply", as in TRL, and not a failure."""

    @property
    def kind(self) -> str:
        """`hf`, `function`, `judge`, or a built-in's name."""
        return _kind(self.use)

    @property
    def named_model(self) -> str | None:
        """The model that it loads, where the user named one."""
        if self.kind == "hf":
            return model_and_label(str(self.use))[0]
        if self.kind == "judge":
            return str(self.use).partition("judge:hf:")[2] or None
        return self.model

    def as_logit(self) -> Self:
        return self.model_copy(update={"output": "logit"})

    def anchored(self) -> Self:
        """The same reward, with paths that mean the same from any folder."""
        if self.kind == "judge":
            return self.model_copy(update={"use": f"judge:{anchored_judge(str(self.use))}"})
        paths = {key: anchored(path) for key in ("model", "corpus") if (path := getattr(self, key))}
        if self.kind in ("hf", "function") and isinstance(self.use, str):
            prefix = "hf:" * (self.kind == "hf")
            paths["use"] = prefix + anchored(self.use.removeprefix(prefix))
        return self.model_copy(update=paths)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = _split_options(value)
        elif callable(value):
            value = {"use": value}
        if not isinstance(value, Mapping) or "use" not in value:
            raise ValueError(f"a reward is a string, a callable or a mapping with `use`: {value!r}")
        given = {key: option for key, option in value.items() if option is not None}
        allowed = (*_ALWAYS, *_OPTIONS[_kind(value["use"])])
        name = _default_name(value["use"])
        if unknown := [key for key in given if key not in allowed]:
            raise ValueError(
                f"{name} takes no option {unknown[0]!r}. It takes {', '.join(allowed[1:])}."
            )
        return {"name": name, **given}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind == "regex":
            if self.pattern is None:
                raise ValueError("regex needs a pattern, as in regex,pattern=^Yes")
            try:
                re.compile(self.pattern)
            except re.error as error:
                raise ValueError(
                    f"{self.pattern!r} is not a regular expression: {error}."
                ) from None
        if self.kind == "judge":
            backend = backend_of(str(self.use))[0]
            if self.rank and (backend == "hf" or self.sentences):
                raise ValueError("rank is for whole answers, and a judge at a URL or in a folder.")
            if self.model and backend != "http":
                raise ValueError("model is for a judge at a URL. Leave it out.")
            if (self.max_tokens or self.dtype != "float32") and backend != "hf":
                raise ValueError("max_tokens and dtype are for judge:hf:MODEL. Leave them out.")
        if self.kind == "hf":
            model, label = model_and_label(str(self.use))
            if not model or (label and self.label is not None):
                raise ValueError("write hf:MODEL or hf:MODEL:LABEL, with one label at most.")
            if self.pair_template and not self.template:
                raise ValueError("pair_template is the second text. Give the first as template.")
        return self

    @model_serializer
    def _compact(self) -> str | dict[str, Any]:
        use = self.use if isinstance(self.use, str) else address(self.use)
        defaults = {key: field.default for key, field in type(self).model_fields.items()}
        defaults |= {"use": self.use, "name": _default_name(use)}
        options = {key: value for key, value in self if value != defaults[key]}
        return {"use": use, **options} if options or "," in use else use


class RewardSettings(JudgeSettings):
    """The rewards that a command calls."""

    reward: Several[RewardSpec] = []
    """hf:MODEL[:LABEL], FILE.py:FUNCTION, judge:URL, judge:hf:MODEL, judge:folder:DIR or a
    built-in's name. Several are summed.
    Options follow commas, as in tfidf,weight=0.5 or length,train=false."""
    max_reward_failures: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Stop when more than this share of recent answers could not be scored."""
    reward_timeout: Annotated[float, Field(gt=0, le=10**6)] | None = REWARD_SECONDS
    """The seconds that one call of a reward function may take."""
    exact_match_rule: Literal["strict", "squad"] = "strict"
    """squad: SQuAD's official rule, which also ignores signs, decimal points and a lone A."""
    cache_dir: Location | None = None
    """Where to keep costly results, to share them between runs."""

    @property
    def rewards_run_apart(self) -> bool:
        """Whether functions run in a thread, so that a short limit also holds for calls into C."""
        return (self.reward_timeout or REWARD_SECONDS) < REWARD_SECONDS

    @model_validator(mode="after")
    def _check_judges(self) -> Self:
        for spec in self.reward:
            is_server = spec.kind == "judge" and backend_of(str(spec.use))[0] == "http"
            if is_server and not (spec.model or self.judge_model):
                raise ValueError(f"Name the model to ask {spec.use} for with --judge-model.")
        return self


class ScoreSettings(RewardSettings, ReadSettings):
    """The settings of `score`."""

    data: Data
    """The answers to score: files, a folder of splits or a hub data set id."""
    out: JsonLinesFile
    """The JSONL file to write. The same command continues an interrupted one."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps... auto: the accelerator, if there is one."""


def model_and_label(use: str) -> tuple[str, str | None]:
    """The parts of hf:MODEL[:LABEL]. A folder's name may hold colons of its own."""
    whole = use.removeprefix("hf:")
    model, colon, label = whole.rpartition(":")
    if not colon or Path(whole).expanduser().is_dir():
        return whole, None
    return model, label or None


def address(function: Callable[..., Any]) -> str:
    """FILE.py:NAME if that leads back to the callable, or else its marked qualified name."""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None) or ""
    if file.endswith(".py") and getattr(module, name, None) is function:
        return f"{Path(file).resolve()}:{name}"
    return UNSAVED + name


def _split_options(text: str) -> dict[str, str]:
    # Only a comma before `word=` starts an option, so templates and patterns may hold others.
    use, *options = re.split(r",\s*(?=[A-Za-z_][\w-]*=)", text)
    pairs = (option.split("=", 1) for option in options)
    unquoted = {key.replace("-", "_"): re.sub(r"^'(.*)'$", r"\1", value) for key, value in pairs}
    return {**unquoted, "use": use.strip()}


def _kind(use: Any) -> str:
    text = str(use)
    if text.startswith("hf:"):
        return "hf"
    if text.partition(":")[0] == "judge":
        backend_of(text)
        return "judge"
    if callable(use) or text.startswith(UNSAVED) or re.fullmatch(r".+\.py:\w+", text):
        return "function"
    if text in _BUILT_IN_OPTIONS:
        return text
    if "://" in text:  # Not repeated, since it may hold a password.
        raise ValueError("a server is given as judge:URL.")
    close = difflib.get_close_matches(text, _BUILT_IN_OPTIONS, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise ValueError(
        f"unknown reward {use!r}. {hint}Give hf:MODEL[:LABEL], FILE.py:FUNCTION, judge:URL "
        f"or one of {', '.join(sorted(_BUILT_IN_OPTIONS))}."
    )


def _default_name(use: str | Callable[..., Any]) -> str:
    if callable(use):
        use = address(use)
    if use.startswith("judge:"):
        return "judge"
    if not use.startswith("hf:"):
        return re.split(r"[:.]", use)[-1].strip("<>")
    path = Path(model_and_label(use)[0])
    return (path.parent.name if path.name == "model" else "") or path.name or "model"
