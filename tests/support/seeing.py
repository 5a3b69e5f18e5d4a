"""Tiny configs and processors of vision-language families. Each lays out and batches its images in another way."""

import transformers as t

from support import tiny

SMALL = tiny.LAYERS | {"initializer_range": 0.1}
WRITING = tiny.IDS | SMALL | {"vocab_size": 320, "num_key_value_heads": 1}
SEEING_SIZES = SMALL | {"image_size": 8, "patch_size": 4}


def marked(**tokens):
    words = tiny.tokenizer(extra_special_tokens=tokens)
    return words, {name: words.convert_tokens_to_ids(token) for name, token in tokens.items()}


def llava_next():
    """It cuts an image into as many tiles as its shape needs."""
    words, ids = marked(image_token="<image>")
    grids = {"image_grid_pinpoints": [[8, 16], [16, 8]]}
    seeing = t.LlavaNextImageProcessorPil(size={"shortest_edge": 8}, crop_size=8, **grids)
    parts = {"vision_config": t.CLIPVisionConfig(**SEEING_SIZES), "text_config": t.LlamaConfig(**WRITING)}
    config = t.LlavaNextConfig(**parts, **grids, image_token_index=ids["image_token"], vision_feature_layer=-1)
    settings = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, t.LlavaNextProcessor(seeing, words, **settings, chat_template=tiny.SEEING_CHAT)


def idefics3():
    """SmolVLM's. It pads each row's tiles to one number."""
    seeing = t.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
    processor = t.Idefics3Processor(seeing, tiny.tokenizer(), image_seq_len=1, chat_template=tiny.SEEING_CHAT)
    parts = {"vision_config": t.Idefics3VisionConfig(**SEEING_SIZES), "text_config": t.LlamaConfig(**WRITING)}
    return t.Idefics3Config(**parts, image_token_id=processor.image_token_id, pad_token_id=0), processor


def gemma3():
    """An image's tokens see each other, and the processor puts line ends around them."""
    words, ids = marked(boi_token="<image>", eoi_token="</image>", image_token="<soft>")
    seeing = t.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    writing = t.Gemma3TextConfig(**WRITING, head_dim=16, sliding_window=16)
    marks = {f"{name}_index": index for name, index in ids.items()}
    config = t.Gemma3Config(
        vision_config=t.SiglipVisionConfig(**SEEING_SIZES), text_config=writing, mm_tokens_per_image=4, **marks
    )
    return config, t.Gemma3Processor(seeing, words, image_seq_length=4, chat_template=tiny.SEEING_CHAT)


def mistral3():
    """It keeps an image's shape, and pads the images of a batch to one size."""
    words, ids = marked(image_token="<image>", image_break_token="<break>", image_end_token="</image>")
    seeing = t.PixtralImageProcessorPil(size={"longest_edge": 16}, patch_size=4)
    parts = {
        "vision_config": t.PixtralVisionConfig(**SEEING_SIZES | {"image_size": 16}),
        "text_config": t.MistralConfig(**WRITING),
    }
    config = t.Mistral3Config(**parts, image_token_index=ids["image_token"], spatial_merge_size=1)
    marks = {"image_token": "<image>", "image_break_token": "<break>", "image_end_token": "</image>"}
    return config, t.PixtralProcessor(seeing, words, patch_size=4, **marks, chat_template=tiny.SEEING_CHAT)


def qwen2_vl():
    """Its positions have three dimensions. Its processor needs torchvision."""
    words, ids = marked(image_token="<image>", video_token="<video>", vision_start_token="<see>")
    seeing = t.Qwen2VLImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 400}, patch_size=4)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = t.Qwen2VLConfig(
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 4},
        text_config=WRITING | {"rope_parameters": rope},
        **{f"{name}_id": index for name, index in ids.items()},
    )
    template = tiny.SEEING_CHAT.replace("<image>", "<see><image>")
    return config, t.Qwen2VLProcessor(seeing, words, t.Qwen2VLVideoProcessor(), chat_template=template)


SEEING = {make.__name__: make for make in (llava_next, idefics3, gemma3, mistral3, qwen2_vl)}
