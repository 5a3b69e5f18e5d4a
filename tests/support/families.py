"""A tiny random model of each family in transformers, made by shrinking its default config."""

import dataclasses
import re
import shutil

import transformers
from transformers.models.auto import modeling_auto

import samestep
from support.seeing import SEEING

_NAMES = {
    "causal_lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "classification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "ctc": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "token_classification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "embedding": [
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
        & modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        *("t5", "mt5", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"),
    ],
    "preference": [
        "llama",
        "gpt2",
        "qwen3",
        "qwen3_moe",
        "gemma2",
        "gemma3",
        "phi3",
        "mistral",
        "granite",
        "mamba",
        "xlm",
    ],
    "speech_seq2seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "image_classification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "vision_lm": SEEING,
    "masked_lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "audio_classification": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
}
PAIRS = [(task, family) for task, families in _NAMES.items() for family in sorted(families)]
#: These do not shrink by the rules below, need another package, or do not survive transformers' own save and load.
TOO_BIG_OR_BROKEN = {
    *("blt", "cohere_compass_text", "dbrx", "dots3_note", "dots3_note_text", "gemma3n", "gemma4_assistant"),
    *("gemma4_unified_assistant", "layoutlmv2", "musicgen", "musicgen_melody", "qwen4_exp", "qwen4_exp_text"),
    *("emu3", "mllama", "granite_speech5_ctc", "youtu"),
    *("reformer", "vibevoice_asr", "xlstm", "zamba"),
    *(
        "canary",
        "cohere_asr",
        "cohere_asr_v2",
        "dia",
        "fun_asr_nano",
        "kyutai_speech_to_text",
        "pop2piano",
        "vibevoice",
    ),
    *("moonshine_streaming", "speech-encoder-decoder"),
    *("dinat", "hgnet_v2", "imagegpt", "levit", "pp_lcnet", "textnet", "timm_wrapper"),
    *("bros", "cvt", "shieldgemma2", "siglip2"),
}
_OTHER_VARIANT = [("image_classification", "perceiver"), ("embedding", "funnel")]  # than the one that is shrunk here
TRIED = [pair for pair in PAIRS if pair[1] not in TOO_BIG_OR_BROKEN and pair not in _OTHER_VARIANT]
#: They take audio, and have no encoder for text.
_LISTENING = "audioflamingo3 glmasr granite_speech granite_speech_plus moss_transcribe_diarize musicflamingo"
_LISTENING += " nemo_speechlm omniasr qwen2_audio qwen3_asr voxtral voxtral_realtime"
REFUSED = {(task, family) for task, family in PAIRS if task.endswith("seq2seq") and family in _LISTENING.split()}
REFUSED |= {("causal_lm", "cpmant")}  # it sees later tokens
#: These are not exact with padding or a shortcut, and so take the plain path. No other family may.
PLAIN = {
    "causal_lm": {"kolibri1_1", "prophetnet", "xlnet"},
    "token_classification": {"canine", "convbert", "fnet", "funnel", "ibert", "nystromformer", "yoso"},
    "masked_lm": {"convbert", "fnet", "funnel", "ibert", "mobilebert", "nystromformer", "perceiver", "yoso"},
    "embedding": {"convbert", "fnet", "ibert", "nystromformer", "yoso"},
    "speech_seq2seq": {"moonshine", "seamless_m4t", "seamless_m4t_v2", "speech_to_text", "speecht5"},
    "seq2seq": {"fsmt", "prophetnet"},
    "classification": {"canine", "convbert", "fnet", "funnel", "ibert", "nystromformer", "t5gemma", "t5gemma2", "yoso"},
}
#: With their own dropout, these draw something that cannot be keyed, and so each row has a pass to itself.
UNKEYED = {"big_bird", "bigbird_pegasus", "nllb-moe", "switch_transformers", "xlnet"}
#: These have no layer that LoRA adapts.
NO_LORA = {"ibert", "phi4_multimodal", "squeezebert"}
VOCABULARY = 272  # the byte tokenizer's 260, and room for the tokens that stand for images and audio

_RATES = r".*(dropout|pdrop|layerdrop|drop_path|jitter|drop_rate).*|mask_(time|feature)_prob|drop_connect_rate"
#: The value for each setting whose name matches. The first match wins.
_SMALL = {
    _RATES: 0.0,
    r"(|src_|tgt_|decoder_|unpadded_|entity_|ngram_)vocab_size(|_per_layer_input|_base)": VOCABULARY,
    r"(pad|blank)_(token_id|index)": 0,
    r"eos_(token_id|index)|sep_token_id": 1,
    r"bos_(token_id|index)|cls_token_id|decoder_start_token_id": 3,
    r".*_token_(id|index)": VOCABULARY - 1,
    r"index(er)?_(kv|num)_heads": 1,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(|.*_)(head_dim|head_size|d_kv|d_head|dim_head|kv_channels|headdim|lora_rank|state_size|d_state)": 16,
    r"(|.*_)(heads|n_head)": 2,
    r"(|.*_)(hidden_size|embed_dim|embedding_size|embedding_dim)|d_model|n_embd|emb_dim|dim|lru_width": 32,
    r".*(intermediate_size|ffn_dim|mlp_dim).*|d_ff|dff|dim_ff|d_inner|hidden_dim|feed_forward_size": 32,
    r"(num_|n_)(|hidden_|encoder_|decoder_)layers?|(|.*_)(en|de)coder_layers|depth|num_blocks": 2,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts|top_k": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace": 1,
    r"(|mamba_)chunk_size|num_conv_pos_embeddings": 8,
    r"num_conv_pos_embedding_groups": 2,
    r"num_kv_shared_layers": 0,
}
#: These are set even if they have no default.
_ALWAYS = {"pad_token_id", "eos_token_id", "bos_token_id", "decoder_start_token_id", "vocab_size", "head_dim"}
_ALWAYS |= {"num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
_SEEING = {
    "image_size": lambda side: 64 if isinstance(side, int) else [64, 64],
    "depths": lambda depths: [1] * len(depths),
    "depth": lambda depths: [1] * len(depths),
    "hidden_sizes": lambda sizes: [size // 4 for size in sizes],
}
_SWIN = {"embed_dim": 24, "window_size": 2}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
#: What the rules above get wrong.
_OWN = {
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA2 | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 64},
    "mamba2": {"num_heads": 4},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1, "layer_types": None},
    "funnel": {"block_sizes": [2, 2], "architectures": ["FunnelBaseModel"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "codegen": {"n_head": 4},
    "longformer": {"attention_window": 8},
    "led": {"attention_window": 8},
    "mobilebert": {"intra_bottleneck_size": 32},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2, "expert_capacity": 10**9},
    "dots1": {"n_shared_experts": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    "lilt": {"hidden_size": 48},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "longcat_flash": {"head_dim": 8},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "visual_embed": False},
    "perceiver": {"d_latents": 32, "num_latents": 4, "num_self_attends_per_block": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "qwen3_next": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "rwkv": {"rescale_every": 1},
    "xmod": {"default_language": "en_XX"},
    **dict.fromkeys(["swin", "swinv2", "donut-swin"], _SWIN),
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.3, "hidden_dim": 320},
    "audio-spectrogram-transformer": {"time_stride": 100, "frequency_stride": 32},
    "whisper": {"max_source_positions": 50},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "bit": {"num_groups": 4},
    "opt": {"word_embed_proj_dim": 32},
}


def config_of(task, family, dropout=False):
    """With `dropout`, it keeps the family's own rates."""
    kind = transformers.CONFIG_MAPPING[family]
    settings = _shrunk(kind(), task, dropout)
    if task == "causal_lm":
        settings |= {"xlm": {"causal": True}, "xlnet": {"attn_type": "uni"}}.get(family, {})
    if family == "encoder-decoder":
        settings["decoder"].update({"is_decoder": True, "add_cross_attention": True})
    if task.endswith("classification"):
        settings["id2label"] = dict(enumerate("abc"))
    if task == "token_classification" and not dropout:  # which decoders take to be 0.1 unless it is set
        settings |= {"classifier_dropout": 0.0}
    return kind(**settings)


def has_dropout(config):
    rates = (value for name, value in config.get_text_config().to_dict().items() if re.fullmatch(_RATES, name))
    return any(type(rate) is float and rate > 0 for rate in rates)


def _shrunk(config, task, dropout):
    settings, stored = {}, vars(config)
    for field in dataclasses.fields(config):
        name, value = field.name, stored.get(field.name)
        small = next((small for pattern, small in _SMALL.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_shrunk(value, task, dropout))
        elif dropout and re.fullmatch(_RATES, name):
            continue
        elif small is not None and type(value) in (int, float) and field.default is not None:
            settings[name] = type(value)(small)
        elif small is not None and name in _ALWAYS:
            settings[name] = small
        elif name == "conv_dim":
            settings[name] = [16] * len(value)
        elif task == "image_classification" and name in _SEEING and value:
            settings[name] = _SEEING[name](value)
        elif name == "is_decoder" and task == "causal_lm":
            settings[name] = True
        elif name in ("layer_types", "mlp_layer_types") and value and len(set(value)) == 2:
            settings[name] = list(dict.fromkeys(value))
        elif name == "mlp_only_layers" and value:
            settings[name] = [0]  # so that the other layer has experts
    if config.is_encoder_decoder:
        settings["decoder_start_token_id"] = 3
    return settings | _OWN.get(config.model_type, {})


def with_working_targets(run, lora):
    """`run()`, once more with the targets that a refusal names, if the model never calls some of its linear layers."""
    try:
        return run()
    except samestep.Refusal as refusal:
        if not (named := re.search(r"Set model.lora.targets=\[(.*)\]", str(refusal))):
            raise
    shutil.rmtree("run", ignore_errors=True)
    lora["targets"] = named[1].split(",")
    return run()
