"""A tiny model's folder with a chat template and a token for each character, and nothing to download."""

import shutil

TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"


def with_characters(model, folder, template=TEMPLATE, words=()):
    """Each of `words` is a token, and takes the place of the character that it begins with."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    shutil.copytree(model, folder)
    characters = [one for one in map(chr, range(512)) if not any(word[0] == one for word in words)]
    tokens = ["<pad>", "<s>", "</s>", *words, *characters][:512]
    inner = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    inner.decoder = decoders.Fuse()
    inner.add_tokens(list(words))
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_object=inner, **options).save_pretrained(folder)
    return str(folder)
