"""Every name that a program could use with the release still works. New ones may join them."""

import json

import pytest
from cyclopts import CycloptsError
from release.stored import FIXTURES, unpack
from release.surface import attributes, parameters, refusal

import upweight
from upweight.cli.app import app

_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_OPTIONAL = ("VAR_POSITIONAL", "VAR_KEYWORD")
_IN_THE_CHANGELOG = [{"method": "a_lol", "reward_loss": "auto"}]
"""A setting that the method does not use is refused, even at its default value."""


def recorded(name):
    return json.loads((FIXTURES / f"{name}.json").read_bytes())


@pytest.mark.parametrize("name", recorded("exports"))
def test_an_export_takes_its_arguments_and_has_its_attributes(name):
    then, export = recorded("exports")[name], getattr(upweight, name)
    assert name in upweight.__all__
    if "attributes" in then:
        assert set(then["attributes"]) <= set(attributes(export))
        assert set(then["bases"]) <= {base.__name__ for base in export.__mro__}
    if "parameters" in then:
        old, new = then["parameters"], parameters(export)
        by_position = [one for one in old if one["kind"] in _BY_POSITION]
        assert new[: len(by_position)] == by_position
        assert [one for one in old if one not in new] == []
        added = [one for one in new if one not in old and one["kind"] not in _OPTIONAL]
        assert [one for one in added if one["default"] == "required"] == []


@pytest.mark.parametrize("command", recorded("flags"))
def test_a_command_takes_its_flags(command):
    def parse(line):
        app.parse_args([command, *line.split()], exit_on_error=False, print_error=False)

    lines = recorded("flags")[command]
    for line in lines.values():
        parse(line)
    with pytest.raises(CycloptsError):  # A parser that took any flag would prove nothing.
        parse(f"{lines['by_position']} --no-such-flag 1")


@pytest.mark.parametrize("function", recorded("keywords"))
def test_a_function_takes_its_keywords_and_their_choices(function):
    unpack("3a809ac")
    then = recorded("keywords")[function]
    assert refusal(function, {"no_such_keyword": 1})
    accepted = [given for given in then["accepted"] if given not in _IN_THE_CHANGELOG]
    refused = [refusal(function, given) for given in (then["defaults"], *accepted)]
    assert [message for message in refused if message] == []
