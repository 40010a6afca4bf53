from upweight.runtime.user_modules import imported_files


def test_a_library_installed_beside_the_users_modules_is_not_one_of_them(tmp_path):
    files = {
        "reward.py": "import own, library.part, single",
        "library-1.0.dist-info/RECORD": "library/__init__.py,,\nlibrary/part.py,,\nsingle.py,,\n",
        **dict.fromkeys(["own.py", "single.py", "library/__init__.py", "library/part.py"], ""),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert imported_files(tmp_path / "reward.py") == [tmp_path / "own.py"]
