"""Tiny random models, their tokenizers, and text of uneven length."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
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


def masked_bert(folder):
    config = transformers.AutoConfig.from_pretrained(bert(folder))
    return save(folder, transformers.AutoModelForMaskedLM, config, tokenizer("<s> $A </s>", mask_token="~"))


def with_own_code(folder):
    """A BERT that needs the Python file in its folder. Importing that leaves a file called `ran`."""
    folder = Path(bert(folder))
    (folder / "own.py").write_text(
        "import pathlib\nimport transformers as t\npathlib.Path('ran').touch()\n"
        "class Config(t.BertConfig):\n    model_type = 'own'\n"
        "class Model(t.BertForSequenceClassification):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"model_type": "own", "auto_map": classes}))
    return folder


def gpt2(folder, width=32):
    config = transformers.GPT2Config(
        **IDS,
        n_embd=width,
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


def mixtral(folder):
    """Its config turns the balancing loss on."""
    balancing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = transformers.MixtralConfig(
        **IDS | LAYERS | balancing, num_key_value_heads=1, num_local_experts=4, initializer_range=0.1
    )
    return save(folder, transformers.AutoModelForCausalLM, config, tokenizer("<s> $A"))


def tagger(folder, labels=("O", "B-X", "I-X")):
    config = transformers.AutoConfig.from_pretrained(bert(folder, labels))
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return save(folder, transformers.AutoModelForTokenClassification, config, words)


def regnet(folder):
    """Its batch norm has statistics of its own. It is smooth: rounding could flip a ReLU or a max-pooling."""
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "x"}
    config = transformers.RegNetConfig(**sizes, hidden_act="gelu", id2label=dict(enumerate("abc")))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(config)
    model(torch.randn(4, 3, 16, 16))
    model.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


def whisper(folder, **settings):
    """It hears one second, and knows English and German."""
    special = [
        "<|startoftranscript|>",
        "<|en|>",
        "<|zh|>",
        "<|de|>",
        "<|translate|>",
        "<|transcribe|>",
        "<|notimestamps|>",
    ]
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>", *special]
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    words = transformers.WhisperTokenizer(vocab=ids, merges=[], extra_special_tokens=special, pad_token="<|endoftext|>")
    marks = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 256) | {"decoder_start_token_id": 257}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in BART_SIZES.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 64}
    config = transformers.WhisperConfig(
        **marks | sizes | settings, vocab_size=len(ids), init_std=0.1, begin_suppress_tokens=None
    )
    save(folder, transformers.AutoModelForSpeechSeq2Seq, config, words)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    generation = transformers.GenerationConfig(
        **marks,
        is_multilingual=True,
        lang_to_id={name: ids[name] for name in special[1:4]},
        task_to_id={name: ids[f"<|{name}|>"] for name in ("translate", "transcribe")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
    )
    generation.save_pretrained(folder)
    return str(folder)


SEEING_CHAT = CHAT.replace(
    "{{ m.content }}", "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
)


def llava(folder):
    """An image is four tokens."""
    words = tokenizer(extra_special_tokens={"image_token": "<image>"})
    seeing = transformers.CLIPVisionConfig(**LAYERS, image_size=8, patch_size=4, initializer_range=0.1)
    writing = transformers.LlamaConfig(**IDS | LAYERS | {"vocab_size": 261}, initializer_range=0.1)
    config = transformers.LlavaConfig(
        vision_config=seeing, text_config=writing, image_token_index=260, vision_feature_layer=-1
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        words,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=SEEING_CHAT,
    )
    return save(folder, transformers.AutoModelForImageTextToText, config, processor)


def write_image(path, seed, size=(20, 14)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)).save(path)
    return str(path)


def t5(folder, kind=transformers.T5Config):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    config = kind(**IDS | sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return save(folder, transformers.AutoModelForSeq2SeqLM, config, tokenizer("$A </s>"))


def bart(folder):
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in BART_SIZES.items()}
    config = transformers.BartConfig(
        **IDS | sizes, d_model=32, dropout=0.0, decoder_start_token_id=1, forced_eos_token_id=1, init_std=0.1
    )
    return save(folder, transformers.AutoModelForSeq2SeqLM, config, tokenizer("<s> $A </s>"))


BART_SIZES = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
SPEECH = {"conv_dim": [16, 16], "conv_kernel": [10, 8], "conv_stride": [10, 8], "num_conv_pos_embedding_groups": 2}
STEADY = dict.fromkeys(["hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"], 0.0)


def speech(folder, kind=transformers.Wav2Vec2Config, characters="ABCDEFGHIJKLMNOPQRSTUVWXYZ", **settings):
    """A frame is 80 samples."""
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", *characters]
    Path(folder).mkdir()
    Path(folder, "vocab.json").write_text(json.dumps({symbol: index for index, symbol in enumerate(symbols)}))
    words = transformers.Wav2Vec2CTCTokenizer(f"{folder}/vocab.json")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    settings = LAYERS | SPEECH | STEADY | {"num_conv_pos_embeddings": 8, "apply_spec_augment": False} | settings
    return save(folder, transformers.AutoModelForCTC, kind(vocab_size=len(symbols), **settings), words)


def speech_processor(folder, config):
    """The feature extractor that a CTC family takes, and a tokenizer of capital letters that fills its head."""
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    symbols += [f"<{index}>" for index in range(len(symbols), getattr(config, "vocab_size", 0))]
    Path(folder, "vocab.json").write_text(json.dumps({symbol: index for index, symbol in enumerate(symbols)}))
    kinds = transformers.FEATURE_EXTRACTOR_MAPPING
    extractor = kinds.get(type(config), transformers.Wav2Vec2FeatureExtractor)()
    if config.model_type == "wav2vec2-bert":
        extractor = transformers.SeamlessM4TFeatureExtractor()
    words = transformers.Wav2Vec2CTCTokenizer(f"{folder}/vocab.json")
    extractor.save_pretrained(folder)
    words.save_pretrained(folder)
    return extractor, words


def frames(model, inputs, most):
    """Some feature extractors pad even a single clip."""
    if "attention_mask" not in inputs:
        return most
    unpadded = inputs["attention_mask"].sum()
    return min(int(getattr(model, "_get_subsampling_output_length", int)(unpadded)), most)


def write_audio(path, samples, rate=16000, codec="pcm_f32le"):
    """`samples` is channels x time."""
    av = pytest.importorskip("av")
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return str(path)


def write_video(path, frames, seed=0, fps=25, sound=True, times=None):
    """Frame i has the grey level 8 i, under noise. `times` are in frames."""
    av = pytest.importorskip("av")
    rng, times = np.random.default_rng(seed), times or range(frames)
    with av.open(str(path), "w") as file:
        picture = file.add_stream("ffv1", rate=fps, width=16, height=16, pix_fmt="bgr0")
        audio = file.add_stream("flac", rate=16000, layout="mono") if sound else None
        for at, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray((8 * at + rng.integers(0, 8, (16, 16, 3))).astype(np.uint8))
            frame.pts = time
            file.mux(picture.encode(frame))
        file.mux(picture.encode(None))
        if audio:
            count = (times[-1] + 1) * 16000 // fps
            noise = rng.normal(0, 0.2, (1, count)) * np.sin(np.arange(count) / 700)
            frame = av.AudioFrame.from_ndarray(noise.astype(np.float32), format="fltp", layout="mono")
            frame.sample_rate, frame.pts = 16000, 0
            file.mux([*audio.encode(frame), *audio.encode(None)])
    return str(path)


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
