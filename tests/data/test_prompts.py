import pytest
import tiny

from upweight.data.prompt_templates import fill, plain_text, wrap
from upweight.data.records import Example
from upweight.data.tokenizing.template import ChatTemplate
from upweight.errors import UserError
from upweight.settings.prompts import PromptSettings

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
]


def test_fill_replaces_names_with_any_value():
    assert fill("{a} {größe}{none} {a}", {"a": "x", "größe": 0, "none": None}) == "x 0 x"


def test_fill_never_reads_placeholders_in_the_values():
    assert fill("{a}{b}", {"a": r"{b}\1", "b": "!"}) == r"{b}\1!"


@pytest.mark.parametrize("text", ['{"a": 1}', "{a.__class__}", "{a[0]}", "{a!r}", "{} {0} {", "}"])
def test_fill_leaves_other_braces(text):
    assert fill(text, {"a": "x"}) == text


def test_fill_lists_the_known_names():
    with pytest.raises(UserError, match=r"asks for \{questoin\}.*\{prompt\}, \{question\}"):
        fill("{questoin}", {"prompt": "", "question": ""})


def test_plain_text_ends_where_the_assistant_speaks():
    expected = "System: Be brief.\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"
    assert plain_text(CONVERSATION) == expected
    assert plain_text(" as it is ") == " as it is "


def test_wrap_changes_only_a_copy_of_the_last_user_turn():
    wrapped = wrap(Example(CONVERSATION, columns={"topic": "cats"}), "{topic}: {prompt}{eos}", "$")
    assert wrapped == [*CONVERSATION[:3], {"role": "user", "content": "cats: Why?$"}]
    assert CONVERSATION[3]["content"] == "Why?"


def render(source, columns):
    template = ChatTemplate(tiny.tokenizer(), PromptSettings(chat_template=source))
    return template.render(CONVERSATION, template.variables(columns), prompt=True)


def test_a_chat_template_sees_the_columns():
    source = "{{ tone }} {{ messages[-1].content }} {{ tools[0].name }}"
    columns = {"tone": "kind", "tools": [{"name": "search"}]}
    assert render(source, columns) == "kind Why? search"


def test_columns_cannot_change_how_a_chat_template_is_called():
    source = "{{ messages[1].content }}{{ eos_token }}"
    names = ["tokenize", "chat_template", "messages", "documents", "eos_token", "conversation"]
    assert render(source, dict.fromkeys(names, "{{ 1 }}")) == "Hi<eos>"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{% for %}", "not valid Jinja"),
        ("{{ raise_exception('No system turns') }}", "system, user.*No system turns"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_bad_chat_template_is_the_users_to_mend(source, complaint):
    with pytest.raises(UserError, match=complaint):
        render(source, {})
