"""Prompts that open alike get the ids that transformers gives each of them alone."""

import random

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken

from megaflow.models.chat.conversation import Passage
from megaflow.models.chat.encoder import Encoder

pytestmark = pytest.mark.quick

PIECES = ["<go>", "<go>", "<end>", "a", "b", "ab", "A", " ", "  ", "\n", ">", "<"]
ADDED = {
    "plain": [AddedToken("<go>", special=True, normalized=False)],
    "strips": [AddedToken("<go>", special=True, normalized=False, lstrip=True, rstrip=True)],
    "normalized": [AddedToken("<go>", special=True, normalized=True), AddedToken("o>A", normalized=False)],
    "single_word": [AddedToken("<go>", special=True, normalized=False, single_word=True)],
    "inside_another": [AddedToken("<go>", special=True, normalized=False), AddedToken("a<go>b", normalized=False)],
    "overlapped": [AddedToken("<go>", special=True, normalized=False), AddedToken("a<g", normalized=False)],
}
SPLITTERS = {
    "bytes": tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True),
    "space_first": tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    "space_always": tokenizers.pre_tokenizers.Metaspace(prepend_scheme="always"),
}


def tokenizer_with(added, splitter):
    merges = [("a", "b"), ("a", "<"), (">", "a"), ("▁", "a")]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "▁", "\n", *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = splitter
    backend.add_tokens([*added, AddedToken("<end>", special=True, normalized=False)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def ids_of(encoder, texts):
    return encoder.prompt_ids([Passage(text, "", is_templated=True) for text in texts])


@pytest.mark.parametrize("splitter", SPLITTERS)
@pytest.mark.parametrize("added", ADDED)
def test_a_prompts_ids_do_not_depend_on_the_prompts_beside_it(added, splitter):
    tokenizer = tokenizer_with(ADDED[added], SPLITTERS[splitter])
    encoder = Encoder(tokenizer)
    chance = random.Random(0)

    def some_text(most_pieces):
        return "".join(chance.choices(PIECES, k=chance.randint(0, most_pieces)))

    for _ in range(500):
        opening = some_text(6)
        texts = [opening + some_text(3) for _ in range(6)]
        assert ids_of(encoder, texts) == [tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts]


def test_a_shared_system_prompt_is_tokenised_once(monkeypatch):
    encoder = Encoder(tokenizer_with(ADDED["plain"], SPLITTERS["bytes"]))
    encoded = []
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda texts: encoded.extend(texts) or encode(texts))
    ids_of(encoder, [f"<go>Be brief.<end><go>What is {number} squared?<end>" for number in range(20)])
    assert sum("Be brief." in text for text in encoded) == 1
