"""ROUGE, BLEU, chrF and error rates over a whole set, all as fractions."""

import unicodedata

import regex

# Scripts that put no spaces between words, or join words with their particles, are scored by character.
# The usual ROUGE tokenizer would drop them altogether.
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u3001-\u303f\u30fb\u30fc]"
)
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")


def _spaced(text: str) -> str:
    return str(_UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", text)))


class _Words:
    def tokenize(self, text: str) -> list[str]:
        return list(_WORD.findall(_spaced(text).lower()))


def overlap(predictions: list[str], references: list[str]) -> dict[str, float]:
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    kinds = ["rouge1", "rouge2", "rougeL"]
    rows = list(map(RougeScorer(kinds, tokenizer=_Words()).score, references, predictions))
    scores = {kind: sum(row[kind].fmeasure for row in rows) / len(rows) for kind in kinds}
    bleu = sacrebleu.corpus_bleu(list(map(_spaced, predictions)), [list(map(_spaced, references))], force=True)
    return scores | {"bleu": bleu.score / 100, "chrf": sacrebleu.corpus_chrf(predictions, [references]).score / 100}


def error_rates(predictions: list[str], references: list[str]) -> dict[str, float]:
    import jiwer

    return {"wer": jiwer.wer(references, predictions), "cer": jiwer.cer(references, predictions)}
