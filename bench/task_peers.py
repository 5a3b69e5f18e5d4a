"""One rank of a peer that is made for its task: TRL or sentence-transformers. speed.py starts it."""

from typing import Any

import datasets
import torch
import transformers

from peers import Peer, Ticks, in_given_order, main, train_and_save, trainer_arguments  # isort: skip


def _dataset(rows: list[dict[str, Any]]) -> Any:
    return datasets.Dataset.from_list([{name: row[name] for name in row if name != "length"} for row in rows])


def _with_trl(kind: Any, peer: Peer, settings: Any, dataset: Any) -> None:
    from trl.trainer import utils

    utils._use_triton = lambda _: True  # as on a GPU, it then projects only the positions that have a target
    tokenizer, ticks = transformers.AutoTokenizer.from_pretrained(peer.workload.model), [Ticks(peer)]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    given = {"args": settings, "train_dataset": dataset, "processing_class": tokenizer, "callbacks": ticks}
    train_and_save(in_given_order(kind, peer)(peer.create_model(), **given))


def sft(peer: Peer) -> None:
    import trl

    settings = trl.SFTConfig(**trainer_arguments(peer), max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
    _with_trl(trl.SFTTrainer, peer, settings, _dataset(peer.ordered_rows()))


def dpo(peer: Peer) -> None:
    """As in samestep, the reference's log-probabilities are computed before the first step."""
    import trl

    settings = trl.DPOConfig(**trainer_arguments(peer), precompute_ref_log_probs=True)
    rows = _dataset(peer.ordered_rows()).to_list()  # TRL's ranks exchange them by a file beside the dataset's own
    stored = datasets.Dataset.from_generator(lambda: iter(rows), cache_dir=str(peer.folder / "datasets"))
    _with_trl(trl.DPOTrainer, peer, settings, stored)


def sentence_transformers(peer: Peer) -> None:
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    class InGivenOrder(library.SentenceTransformerTrainer):  # type: ignore[misc]
        def get_batch_sampler(self, dataset: Any, batch_size: int, drop_last: bool, *_: Any, **__: Any) -> Any:
            return torch.utils.data.BatchSampler(torch.utils.data.SequentialSampler(dataset), batch_size, drop_last)

    model = library.SentenceTransformer(peer.workload.model, device=peer.spec["device"])
    model.transformers_model.pooler.requires_grad_(False)
    loss = losses.MultipleNegativesRankingLoss(model)
    settings = library.SentenceTransformerTrainingArguments(**trainer_arguments(peer))
    train_and_save(InGivenOrder(model, settings, _dataset(peer.ordered_rows()), loss=loss, callbacks=[Ticks(peer)]))


if __name__ == "__main__":
    main(sft, dpo, sentence_transformers)
