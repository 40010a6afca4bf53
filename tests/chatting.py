"""A tokenizer of single characters and control tokens, and ways to read what a codec trains."""

from itertools import groupby

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from upweight.data.tokenizing.codec import TextCodec, tokenize
from upweight.data.tokenizing.sequences import sequences_of
from upweight.settings.prompts import PromptSettings

CONTROLS = ["<system>", "<user>", "<assistant>", "<tool>", "<end>"]
PLAIN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
WITH_TOOLS = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
THINKING = (
    "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{{ '</think>' if quick }}{% endif %}"
)
"""Only the last turn keeps its thinking block, so each answer needs a sequence of its own."""


def characters(template=PLAIN, controls=CONTROLS):
    tokens = ["<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>", pad_token="<eos>"
    )
    tokenizer.add_tokens(list(controls), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def codec(template=PLAIN, encoder_decoder=False, **settings):
    parsed = PromptSettings.parse(settings)
    return TextCodec(characters(template), parsed, encoder_decoder=encoder_decoder)


def save(folder, template=PLAIN, stops=("<eos>", "<end>"), positions=4096, controls=CONTROLS):
    """A tiny Llama with that tokenizer. It is instruction-tuned if it stops at <end>."""
    import tiny

    tokenizer = characters(template, controls)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.convert_tokens_to_ids([*stops])}
    tiny.save(folder, "llama", max_position_embeddings=positions, **ids)
    tokenizer.save_pretrained(folder)
    return str(folder)


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def runs(tokenizer, ids, mask):
    """The text of each stretch of tokens, and whether it is trained."""
    stretches = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [(tokenizer.decode([token for token, _ in run]), trained) for trained, run in stretches]


def marked(tokenizer, ids, mask):
    """The text, with «» around what is trained."""
    return "".join(f"«{text}»" if trained else text for text, trained in runs(tokenizer, ids, mask))


def sequences(codec, examples):
    """The ids and the mask of each sequence, as training takes them from the store."""
    return [
        (one.ids, one.loss_mask)
        for group in tokenize(codec, examples).groups
        for one in sequences_of(group)
    ]


def trained(codec, examples):
    return [marked(codec.tokenizer, *sequence) for sequence in sequences(codec, examples)]
