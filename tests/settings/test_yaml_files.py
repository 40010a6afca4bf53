import pytest

from upweight.errors import UserError
from upweight.planning.recipes import load_recipe
from upweight.settings.yaml_files import MAX_BYTES

TEXT = "lr: 1e-5\nprompt_template: café {prompt}  # a note\n"
ORDINARY = {
    **{
        name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")
    },
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "capitals": TEXT.replace("lr", "LR").replace("prompt_t", "Prompt T").encode(),
    "tabs": TEXT.replace(": ", ":\t").replace("5\n", "5\t\n").encode(),
    "json": '{\n\t"lr": 1e-5,\n\t"prompt_template": "café {prompt}"\n}'.encode(),
}
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
REFUSED = {
    "aliases": (ALIASES.encode(), "limit of 100,000 values"),
    "loop": (b"stop: &a [*a]", "limit of 100,000 values"),
    "size": (b" " * (MAX_BYTES + 1), "limit of 1,000,000 bytes"),
    "code": (b"lr: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
    "comment": (b"prompt_template: Question #1: {prompt}", "line 1.*begins a comment"),
    "only comment": (b"prompt_template: ### {prompt}\nlr: 1", "line 1.*begins a comment"),
    "twice": (b"Batch Size: 1\nbatch-size: 2", "line 2.*set twice"),
    "indenting tab": (b"stop:\n\t- a", "line 2.*Indent with spaces"),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_read_like_clean_ones(tmp_path, name):
    (tmp_path / "r.yaml").write_bytes(ORDINARY[name])
    assert load_recipe(tmp_path / "r.yaml") == {"lr": 1e-5, "prompt_template": "café {prompt}"}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_misread_or_never_end_is_refused(tmp_path, name):
    content, message = REFUSED[name]
    (tmp_path / "r.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")
