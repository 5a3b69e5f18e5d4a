"""Tiny random models, their tokenizers, and text of uneven length."""

import csv
import json
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = ["red", "blue", "green", "cat", "dog", "bird", "runs", "sits", "sings", "here", "there", "now"]
SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def sentences(count, seed, longest=12):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.choice([1, 2, longest // 2, longest]))) for _ in range(count)]


def tokenizer(single="$A", pair=None, **more):
    """One token per byte, so it takes any text."""
    symbols = [*SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    inner.post_processor = processors.TemplateProcessing(single, pair, [("</s>", 1), ("<s>", 3)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **SPECIAL, **more)


def save(folder, kind, config, processor):
    torch.manual_seed(0)
    kind.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


IDS = {"vocab_size": 260, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def bert(folder, labels=("a", "b", "c"), head=True):
    config = transformers.BertConfig(
        **IDS | LAYERS,
        id2label=dict(enumerate(labels)),
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.1,
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    words = tokenizer("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", model_input_names=names)
    return save(
        folder,
        transformers.AutoModelForSequenceClassification if head else transformers.AutoModel,
        config,
        words,
    )


def gpt2(folder):
    config = transformers.GPT2Config(
        **IDS,
        n_embd=32,
        n_layer=2,
        n_head=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        initializer_range=0.1,
    )
    return save(folder, transformers.AutoModelForCausalLM, config, tokenizer())


def llama(folder):
    config = transformers.LlamaConfig(**IDS | LAYERS, num_key_value_heads=1, initializer_range=0.1)
    return save(folder, transformers.AutoModelForCausalLM, config, tokenizer("<s> $A", chat_template=CHAT))


def gemma2(folder):
    """It caps its logits after the last projection."""
    config = transformers.Gemma2Config(
        **IDS | LAYERS,
        num_key_value_heads=1,
        head_dim=16,
        final_logit_softcapping=1.0,
        attn_logit_softcapping=None,
        sliding_window=8,
        initializer_range=0.1,
    )
    return save(folder, transformers.AutoModelForCausalLM, config, tokenizer("<s> $A"))


def write_table(path, rows):
    path = Path(path)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return str(path)
