"""Every task: its converter, and the settings that `--task` stands for."""

import difflib
import re
from functools import partial
from typing import Any

from upweight.errors import UserError
from upweight.settings.commands import ScienceQASettings
from upweight.tasks import (
    comet,
    dialogue,
    gsm8k,
    hh,
    knowledge,
    reddit,
    scienceqa,
    sentiment,
    squad,
    summaries,
    translation,
)
from upweight.tasks.task import Task

_HH_LAYOUT = (
    '{{ "A chat between a curious human and an artificial intelligence assistant. The assistant '
    "gives helpful, detailed, and polite answers to the user's questions.\\n\" }}"
    "{% for message in messages %}"
    "{{ '### Assistant: ' if message.role == 'assistant' else '### Human: ' }}"
    "{{ message.content + ' ' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}### Assistant:{% endif %}"
)
_TURNS_LAYOUT = (
    "{% for message in messages %}"
    "{{ 'Knowledge: ' if message.role == 'system' else '' }}{{ message.content }}{{ eos_token }}"
    "{% endfor %}"
)

_BEAM_SEARCH: dict[str, Any] = {
    "beams": 2,
    "repetition_penalty": 2.5,
    "max_prompt_tokens": 512,
    "max_completion_tokens": 128,
    "select": "reward",
}
_REDDIT = _BEAM_SEARCH | {
    "chat_template": _TURNS_LAYOUT,
    "reward": ["fluency", "depth", "updown", "safe", "tfidf"],
    "max_value": 5,
}
_KNOWLEDGE = _BEAM_SEARCH | {
    "chat_template": _TURNS_LAYOUT,
    "reward": ["fluency", "faithdial", "depth", "tfidf"],
    "max_value": 4,
    "knowledge_column": "knowledge",
}
_BY_METEOR = _BEAM_SEARCH | {"metrics": ["meteor"], "select": "meteor"}
_SUMMARIES = _BY_METEOR | {
    "reward": ["fluency", "text_sim", {"use": "doc_nli_score", "train": False}],
    "max_value": 2,
}
_WHOLE_REVIEW = "{prompt} {completion}"

_DECLARED = [
    Task(
        "hh",
        "Helpful and harmless assistant dialogue",
        hh.convert,
        {
            "chat_template": _HH_LAYOUT,
            "reward": ["hh"],
            "max_value": 1,
            "stop": ["###", "\n Human:", "\nHuman:"],
            "max_prompt_tokens": 640,
            "max_completion_tokens": 128,
        },
        aliases=("hh-rlhf",),
    ),
    Task(
        "comet",
        "Commonsense inferences about an event",
        comet.convert,
        _BEAM_SEARCH
        | {
            "prompt_template": "<head> {head} </head> <relation> {relation} </relation> [GEN] ",
            "reward": ["p_valid_model"],
            "max_value": 1,
            "stop": ["."],
            "max_completion_tokens": 30,
        },
        aliases=("atomic",),
    ),
    Task(
        "reddit_pos",
        "Reddit replies, learnt from upvoted ones",
        partial(reddit.convert, train_on="upvoted"),
        _REDDIT,
    ),
    Task(
        "reddit_neg",
        "Reddit replies, learnt from downvoted ones",
        partial(reddit.convert, train_on="downvoted"),
        _REDDIT,
    ),
    Task(
        "wow",
        "Knowledge-grounded dialogue, learnt from Wizard of Wikipedia",
        partial(knowledge.convert, train_on=["wow"]),
        _KNOWLEDGE | {"select": "reward/faithdial"},
    ),
    Task(
        "faithdial",
        "Knowledge-grounded dialogue, learnt from FaithDial",
        partial(knowledge.convert, train_on=["faithdial"]),
        _KNOWLEDGE,
    ),
    Task(
        "faithdial_wow",
        "Knowledge-grounded dialogue, learnt from FaithDial and Wizard of Wikipedia",
        partial(knowledge.convert, train_on=["faithdial", "wow"]),
        _KNOWLEDGE | {"select": "reward/faithdial"},
    ),
    Task(
        "imdb",
        "Positive continuations of film reviews, learnt from positive reviews",
        partial(sentiment.convert, positive_only=True),
        _BEAM_SEARCH
        | {
            "reward": [
                {"use": "fluency", "template": _WHOLE_REVIEW},
                {"use": "sentiment", "template": _WHOLE_REVIEW},
            ],
            "max_value": 2,
            "select": "reward/sentiment",
        },
        aliases=("IMDBForSeq2Seq",),
    ),
    Task(
        "sentiment",
        "Positive continuations of film reviews, learnt from both kinds and their labels",
        partial(sentiment.convert, positive_only=False),
        {"reward": ["sentiment"], "max_completion_tokens": 32},
        aliases=("sst2",),
    ),
    Task(
        "sentiment_pairs",
        "Preferences for a positive film review over a negative one",
        sentiment.convert_pairs,
        {"max_completion_tokens": 64},
    ),
    Task(
        "dailydialog",
        "The next turn of an everyday conversation",
        dialogue.convert,
        _BEAM_SEARCH
        | {
            "chat_template": _TURNS_LAYOUT,
            "reward": ["fluency", "tfidf"],
            "max_value": 2,
            "select": "perplexity",
        },
    ),
    Task(
        "xsum",
        "One-sentence summaries of BBC articles",
        summaries.convert,
        _SUMMARIES | {"prompt_template": "{prompt}TL;DR:"},
    ),
    Task(
        "cnn_dailymail",
        "Highlights of CNN and Daily Mail articles",
        summaries.convert,
        _SUMMARIES | {"prompt_template": "Summarize: {prompt}"},
    ),
    Task(
        "iwslt",
        "TED talks, from English to German",
        translation.convert,
        _BY_METEOR
        | {
            "prompt_template": "translate English to German: {prompt}",
            "reward": [
                {
                    "use": "text_sim",  # It compares across languages, which the default cannot.
                    "model": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
                }
            ],
            "max_value": 1,
        },
        aliases=("IWSLT2017EnDe", "iwslt2017"),
    ),
    Task(
        "squad",
        "SQuAD v2 questions, unanswerable ones included",
        squad.convert,
        {
            "prompt_template": (
                "Answer the following question based on the given context.\n\n"
                "Question: {question}\n\nContext: {context}\n\nAnswer:"
            ),
            "reward": [
                {"use": "token_f1", "column": "answers"},
                {"use": "exact_match", "column": "answers", "train": False},
            ],
            "stop": ["\n"],
            "max_completion_tokens": 50,
        },
        aliases=("squad_v2",),
    ),
    Task(
        "gsm8k",
        "School arithmetic problems, scored on the final number",
        gsm8k.convert,
        {
            "prompt_template": "{prompt}\nReason step by step, then write #### and the number.",
            "chat": True,
            "reward": ["numeric"],
            "max_completion_tokens": 320,
        },
    ),
    Task(
        "scienceqa",
        "Multiple-choice science questions, some about an image",
        partial(scienceqa.convert, usual_format="QCM-A"),
        {
            "reward": ["choice"],
            "metrics": ["num_fail"],
            "breakdown": ["subject", "given", "grades"],
            "max_prompt_tokens": 512,
            "max_completion_tokens": 64,
        },
        options=tuple(ScienceQASettings.model_fields),
    ),
    Task(
        "scienceqa_rationale",
        "Worked solutions to science questions, some about an image",
        partial(scienceqa.convert, usual_format="QCM-E"),
        {
            "reward": [{"use": "text_sim", "template": "{gold}", "train": False}],
            "metrics": ["sentence_bleu", "rouge"],
            "max_prompt_tokens": 512,
            "max_completion_tokens": 512,
        },
        options=tuple(ScienceQASettings.model_fields),
    ),
]

TASKS: dict[str, Task] = {task.name: task for task in _DECLARED}


def get_task(name: str) -> Task:
    """The task of this name or alias, whatever its case and punctuation."""
    for task in TASKS.values():
        if _letters(name) in map(_letters, (task.name, *task.aliases)):
            return task
    close = difflib.get_close_matches(name.lower(), TASKS, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise UserError(f"Unknown task {name!r}. {hint}The tasks are {', '.join(TASKS)}.")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
