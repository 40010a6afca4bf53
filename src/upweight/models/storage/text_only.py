"""A vision-language model's processor, on a machine that lacks the packages for its images."""

import shutil
from pathlib import Path
from typing import Any, NoReturn

from transformers import ProcessorMixin

from upweight.data.prompt_templates import IMAGE_MARK
from upweight.errors import UserError


class TextOnlyProcessor:
    """Gives text the tokens that the real processor would, and refuses images."""

    def __init__(self, name: str, files: list[str], tokenizer: Any, problem: str) -> None:
        """`files` configure the real processor, and `problem` is why that does not load."""
        self.tokenizer = tokenizer
        self.chat_template = ProcessorMixin.get_processor_dict(name)[0].get("chat_template")
        marks = (getattr(tokenizer, name, None) for name in ("boi_token", "image_token"))
        self.image_token = next(filter(None, marks), IMAGE_MARK)
        self._files, self._problem = files, problem

    @property
    def image_processor(self) -> NoReturn:
        raise UserError(self._problem)

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(self._problem)

    def save_pretrained(self, folder: Path) -> None:
        """With the real processor's files, so that the saved model can see images elsewhere."""
        self.tokenizer.save_pretrained(folder)
        for file in map(Path, self._files):
            shutil.copyfile(file, folder / file.name)
