"""The Modelfile of `export --ollama`."""

import json
import re

import chatting
import pytest
import toy
from chatting import assistant, user

from upweight.commands.export import export
from upweight.errors import UserError
from upweight.models.storage.ollama import modelfile
from upweight.settings.commands import ExportSettings

LITERAL = r'\{\{ ("[^"]*") \}\}'


def asked(file, messages):
    """What Go makes of the few actions that the template uses."""

    def text(literal):
        return json.loads(literal.replace(r"\x22", r"\""))

    template = re.search('TEMPLATE """(.*?)"""', file, re.DOTALL)[1]
    branches = re.findall(
        r'eq \$last "(\w*)"\) \(eq \$turn.Role "(\w+)"\) \}\}' + LITERAL, template
    )
    joints = {(last, role): text(literal) for last, role, literal in branches}
    roles = ["", *(one["role"] for one in messages)]
    turns = (
        joints[last, one["role"]] + one["content"]
        for last, one in zip(roles, messages, strict=False)
    )
    return "".join(turns) + text(re.findall(LITERAL, template)[-1])


@pytest.mark.parametrize("system", ["Be brief.", 'Say """{{ .Prompt }}""" \\'])
def test_the_template_writes_what_the_chat_template_does(system):
    codec = chatting.codec(chat=True)
    file, turns = modelfile(codec, system, ["\n\n"]), [user("a"), assistant("b"), user("c")]
    whole = [{"role": "system", "content": system}, *turns]
    given = whole if f'SYSTEM """{system}"""' in file else turns
    assert asked(file, given) == codec.template.render(whole, {}, prompt=True)
    assert 'PARAMETER stop """<end>"""' in file and 'PARAMETER stop """\n\n"""' in file


@pytest.mark.parametrize(
    ("template", "settings", "error"),
    [
        (
            chatting.PLAIN.replace("{{ m.content }}", "{{ loop.index }}{{ m.content }}"),
            {},
            "by its place",
        ),
        (chatting.PLAIN, {"prompt_template": "{topic}: {prompt}"}, "only the prompt"),
    ],
)
def test_what_ollama_could_not_write_is_refused(template, settings, error):
    with pytest.raises(UserError, match=error):
        modelfile(chatting.codec(template, chat=True, **settings), None, [])


def test_the_export_is_merged_and_has_the_datas_system_prompt(tmp_path):
    rows = [{"system": "Be brief.", "prompt": f"q{n}", "completion": "a"} for n in range(8)]
    run = toy.train(
        tmp_path / "run", method="sft", model=chatting.save(tmp_path / "model"), data=rows, steps=1
    )
    out = export(ExportSettings.parse({"run": run.path, "out": tmp_path / "out", "ollama": True}))
    assert (out / "model.safetensors").is_file()
    assert 'SYSTEM """Be brief."""' in (out / "Modelfile").read_text()
