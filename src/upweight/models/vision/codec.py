"""Prompts for a vision-language model, token for token as its processor lays them out."""

import logging
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from PIL import Image

from upweight.data.images import open_picture
from upweight.data.prompt_templates import IMAGE_MARK, with_image_marks
from upweight.data.records import Example, Message, Picture, Prompt, as_messages
from upweight.data.tokenizing.template import ChatTemplate
from upweight.errors import UserError
from upweight.models.vision.image_tokens import ImageCodec, image_id, require_pixels
from upweight.runtime.terminal import counted
from upweight.settings.prompts import PromptSettings

_MANY_TOKENS = 1000

log = logging.getLogger(__name__)


class _Expansion(NamedTuple):
    """What the processor writes in an image's place."""

    text: str
    placeholders: int
    tokens: frozenset[int]


class VisionCodec(ImageCodec):
    """Every placeholder of an image holds that image's id."""

    def __init__(
        self, processor: Any, settings: PromptSettings, placeholders: Sequence[int], **options: Any
    ) -> None:
        """`placeholders` are the model's token ids for images, and then any for video and sound."""
        tokenizer = processor.tokenizer
        super().__init__(tokenizer, settings, check=require_pixels, **options)
        self.processor = processor
        self.placeholders = placeholders
        spelt = tokenizer.convert_ids_to_tokens(list(placeholders))
        self._reserved = {processor.image_token, *filter(None, spelt)}
        self._controls = frozenset(tokenizer.added_tokens_decoder)
        self._by_id: dict[int, _Expansion] = {}
        self._by_size: dict[tuple[int, int], _Expansion] = {}

    def processed(self, picture: Picture, text: str = "", **options: Any) -> Any:
        """The processor's own output for one image, with `text` after it."""
        image, limit = _opened(picture), self.settings.max_image_size
        if limit:
            image.thumbnail((limit, limit))
            size = self.processor.image_processor.size or {}
            # Processors that cut tiles first enlarge every image to this edge.
            if size.get("longest_edge") and not size.get("shortest_edge"):
                options["size"] = {"longest_edge": min(limit, size["longest_edge"])}
        try:
            return self.processor(
                text=[self.processor.image_token + text], images=[[image]], **options
            )
        except ValueError as error:
            raise UserError(
                f"The model's processor refuses the image {picture.path or picture.digest}: "
                f"{error} Replace the image, or change --max-image-size."
            ) from error

    def prompt_text(self, example: Example) -> str:
        text = super().prompt_text(example).replace(IMAGE_MARK, self.processor.image_token)
        if (written := text.count(self.processor.image_token)) != len(example.images):
            raise UserError(
                f"The chat template wrote {counted(written, 'image')} for a row with "
                f"{len(example.images)}. Give a --chat-template that writes each turn's content."
            )
        return text

    def is_chat(self, example: Example) -> bool:
        """A row with images is a chat, since these models only ever saw images in turns."""
        return super().is_chat(example) or bool(example.images and self.template.exists)

    def messages(self, example: Example, answer: Sequence[Message] = ()) -> list[Message]:
        if example.images and not answer:
            self.prompt_text(example)  # refuses a template that leaves an image out
        turns = as_messages(with_image_marks(list(answer), 0, self._reserved))
        return super().messages(example, turns)

    def encode_prompts(self, examples: Sequence[Example], texts: list[str]) -> list[list[int]]:
        prompts = []
        expanded = list(map(self._expanded, examples, texts))
        for example, ids in zip(examples, self._encode(expanded, keep="end"), strict=True):
            images = (
                image_id(picture)
                for picture in example.images
                for _ in range(self._expansion(picture).placeholders)
            )
            ids = [next(images) if token == self.placeholders[0] else token for token in ids]
            prompts.append(self._prompt_frame.around(ids) or [self._start])
        return prompts

    def can_continue(self, between: str) -> bool:
        """The engines look for images only in a sequence's prompt."""
        return IMAGE_MARK not in between and self.processor.image_token not in between

    def _template(self) -> ChatTemplate:
        is_own = self.tokenizer.chat_template and not self.settings.chat_template
        return ChatTemplate(self.tokenizer, self.settings, parts=bool(is_own))

    def _prompt(self, example: Example) -> Prompt:
        return with_image_marks(super()._prompt(example), len(example.images), self._reserved)

    def _completions(self, answers: Sequence[tuple[Example, str]]) -> list[list[int]]:
        escaped = [(one, str(with_image_marks(text, 0, self._reserved))) for one, text in answers]
        return super()._completions(escaped)

    def _expanded(self, example: Example, text: str) -> str:
        """With each image's placeholders. An early turn's prompt may lack the later images."""
        token = self.processor.image_token
        first, *rest = text.replace(IMAGE_MARK, token).split(token)
        pieces = zip(example.images, rest, strict=False)
        return first + "".join(self._expansion(picture).text + text for picture, text in pieces)

    def _expansion(self, picture: Picture) -> _Expansion:
        """It depends only on the image's size, so the costly processor runs once a size."""
        if (key := image_id(picture)) not in self._by_id:
            size = _opened(picture).size
            if size not in self._by_size:
                self._by_size[size] = self._expand(picture)
            self._by_id[key] = self._by_size[size]
        return self._by_id[key]

    def _expand(self, picture: Picture) -> _Expansion:
        output = self.processed(picture, return_text_replacement_offsets=True)
        replacements = output.get("text_replacement_offsets") or [[]]
        text = "".join(one["replacement"] for one in replacements[0])
        [ids] = self._encode([text])
        if not (count := ids.count(self.placeholders[0])):
            raise UserError(
                f"{type(self.processor).__name__} does not say where it puts an image, so this "
                "model can be used on text only. Choose one such as SmolVLM, LLaVA or Gemma 3."
            )
        if count > _MANY_TOKENS >= max((e.placeholders for e in self._by_size.values()), default=0):
            log.info(
                "An image takes %s. --max-image-size can make it cheaper.", counted(count, "token")
            )
        return _Expansion(text, count, frozenset(ids))

    def cut_prompt(self, ids: list[int]) -> list[int]:
        """Only text is cut, from its beginning. Images stay whole, with the tokens around them."""
        images = {token for token in ids if token < 0}
        if not images:
            return super().cut_prompt(ids)
        around = self._controls.union(images, *(self._by_id[image].tokens for image in images))
        runs = [list(run) for _, run in groupby(ids, key=around.__contains__)]
        is_kept = [is_image for run in runs for is_image in [min(run) < 0] * len(run)]
        is_kept[0] |= ids[0] == self.tokenizer.bos_token_id
        text = [place for place, kept in enumerate(is_kept) if not kept]
        limit = min(self.settings.prompt_limit, self.prompt_room - sum(is_kept))
        if limit < 1:
            raise UserError(
                f"A row's images take {sum(is_kept):,} of the "
                f"{counted(self.prompt_room, 'position')} that the model has for a prompt. "
                "Lower --max-image-size or --max-completion-tokens, or give fewer images."
            )
        dropped = set(text[:-limit])
        return [token for place, token in enumerate(ids) if place not in dropped]


def _opened(picture: Picture) -> Image.Image:
    image = open_picture(picture)
    assert image is not None  # `meet` refuses a picture without pixels.
    return image
