"""A long text is cut before it is tokenized. The tokens are those of the whole text."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from samestep.trainer.tasks.huggingface import quick_tokens
from support import tiny

MOST = 32
KINDS = {
    "WordPiece": (lambda: models.WordPiece(unk_token="?"), trainers.WordPieceTrainer, pre_tokenizers.Whitespace),
    "BPE": (models.BPE, trainers.BpeTrainer, pre_tokenizers.ByteLevel),
    "Unigram": (models.Unigram, trainers.UnigramTrainer, pre_tokenizers.Metaspace),
}


def document(words, seed, between=" "):
    return between.join(random.Random(seed).choices(tiny.WORDS, k=words))


TEXTS = [
    *(document(words, words) for words in (1, 29, 30, 31, 700, 3000, 9000)),
    document(4000, 1, ""),
    document(300, 2, " " * 90),
    " " * 5000 + document(2000, 3) + " " * 5000,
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


@pytest.mark.parametrize("side", ["right", "left"])
def test_texts_and_pairs_are_truncated_as_by_the_tokenizer(words, side):
    words.truncation_side = side
    for texts in {"text": TEXTS}, {"text_target": TEXTS}, {"text": TEXTS, "text_pair": TEXTS[1:] + TEXTS[:1]}:
        expected, whole = words(**texts, truncation=True, max_length=MOST), words(**texts)["input_ids"]
        found = quick_tokens.truncated(words, MOST, texts)
        assert {name: [tokens[name] for tokens, _ in found] for name in expected} == dict(expected)
        assert [is_truncated for _, is_truncated in found] == [len(ids) > MOST for ids in whole]


def test_without_its_middle_a_text_starts_and_ends_in_the_same_tokens(words):
    for text in TEXTS:
        whole, ends = words([text, quick_tokens.both_ends(words, text, MOST)])["input_ids"]
        assert (ends[:MOST], ends[-MOST:]) == (whole[:MOST], whole[-MOST:])
    assert len(quick_tokens.both_ends(words, document(90_000, 0), MOST)) < 5000
