"""A long text is cut before it is tokenized. The tokens are those of the whole text."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from samestep.trainer.models import tokenizing
from support import tiny

MOST = 256
KINDS = {
    "WordPiece": (lambda: models.WordPiece(unk_token="?"), trainers.WordPieceTrainer, pre_tokenizers.Whitespace),
    "BPE": (models.BPE, trainers.BpeTrainer, pre_tokenizers.ByteLevel),
    "Unigram": (models.Unigram, trainers.UnigramTrainer, pre_tokenizers.Metaspace),
}


def document(words, seed, between=" "):
    return between.join(random.Random(seed).choices(tiny.WORDS, k=words))


TEXTS = [
    *(document(words, words) for words in (1, 253, 254, 255, 1200, 1300, 2200)),
    document(1800, 1, ""),
    document(70, 2, " " * 90),
    " " * 2500 + document(500, 3) + " " * 2500,
]


@pytest.fixture(params=KINDS, scope="module")
def words(request):
    model, trainer, splitter = KINDS[request.param]
    inner = Tokenizer(model())
    inner.pre_tokenizer = splitter()
    inner.train_from_iterator([document(900, 0)], trainer(vocab_size=120, special_tokens=["?", "<s>", "</s>"]))
    inner.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names)


@pytest.mark.parametrize("side", ["right", pytest.param("left", marks=pytest.mark.long)])
def test_texts_and_pairs_are_truncated_as_by_the_tokenizer(words, side):
    words.truncation_side = side
    pairs = ({"text": TEXTS, "text_pair": others} for others in (TEXTS, TEXTS[1:] + TEXTS[:1], TEXTS[-1:] + TEXTS[:-1]))
    for texts in {"text": TEXTS}, {"text_target": TEXTS}, *pairs:
        expected, whole = words(**texts, truncation=True, max_length=MOST), words(**texts)["input_ids"]
        found = tokenizing.truncated(words, MOST, texts)
        assert {name: [tokens[name] for tokens, _ in found] for name in expected} == dict(expected)
        assert [is_truncated for _, is_truncated in found] == [len(ids) > MOST for ids in whole]


def test_without_its_middle_a_text_starts_and_ends_in_the_same_tokens(words):
    for text in *TEXTS, document(9000, 4), document(4000, 5, ""):
        whole, ends = words([text, tokenizing.both_ends(words, text, MOST)])["input_ids"]
        assert (ends[:MOST], ends[-MOST:]) == (whole[:MOST], whole[-MOST:])
    assert len(tokenizing.both_ends(words, document(90_000, 0), MOST)) < 10_000
