"""Flash attention over rows of different lengths. As on a real card, it takes only half precision."""

import itertools
import math

import torch

from standin import api, card
from standin.storage import aten, on_device, on_host, register

calls = []  # the number of rows in each
windows = set()


def _rows(query_ends, key_ends):
    bounds = (itertools.pairwise(on_host(ends).tolist()) for ends in (query_ends, key_ends))
    return [(slice(*queries), slice(*keys)) for queries, keys in zip(*bounds, strict=True)]


def _of_row(query, key, value, window, scale):
    """The arguments of the CPU's fused kernel. Where there are more keys than queries, the last of both line up."""
    inputs, options = [each.transpose(0, 1)[None] for each in (query, key, value)], {"scale": scale}
    if window == (-1, 0) and len(query) == len(key):
        return inputs, True, options
    before, after = (len(key) if side < 0 else side for side in window)
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    return inputs, False, options | {"attn_mask": torch.where((ahead < -before) | (ahead > after), -math.inf, 0.0)}


def _output(*row):
    inputs, is_causal, options = _of_row(*row)
    return aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, is_causal, **options)


def _gradients(d_output, *row):
    inputs, is_causal, options = _of_row(*row)
    given = d_output.transpose(0, 1)[None], *inputs, *_output(*row), 0.0, is_causal
    return [
        each[0].transpose(0, 1) for each in aten._scaled_dot_product_flash_attention_for_cpu_backward(*given, **options)
    ]


def _window(is_causal, window_size_left=-1, window_size_right=-1, **_):
    return window_size_left, 0 if is_causal else window_size_right


def _on_host(query, key, value):
    """With keys and values for each head."""
    repeated = (on_host(each).repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    return [each.float() for each in (on_host(query), *repeated)]


def _forward(query, key, value, query_ends, key_ends, most_queries, most_keys, _, is_causal, *__, scale=None, **more):
    is_old = api.get_device_capability() < (8, 0)
    if is_old or {query.dtype, key.dtype, value.dtype} not in ({torch.float16}, {torch.bfloat16}):
        raise RuntimeError("FlashAttention only supports fp16 and bf16, on Ampere GPUs or newer")
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert not any(tensor.is_cpu for tensor in (query, key, value, query_ends, key_ends))
    rows, card.busy = _rows(query_ends, key_ends), True
    assert all(own.stop - own.start <= most_queries and seen.stop - seen.start <= most_keys for own, seen in rows)
    calls.append(len(rows))
    windows.add(window := _window(is_causal, **more))
    q, k, v = _on_host(query, key, value)
    output = torch.cat([_output(q[a], k[b], v[b], window, scale)[0][0].transpose(0, 1) for a, b in rows])
    unused = torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(0)
    return tuple(map(on_device, (output.to(query.dtype), *unused)))


def _backward(d_output, query, key, value, _, __, query_ends, key_ends, *others, scale=None, **more):
    window, scale = _window(others[3], **more), scale or query.shape[2] ** -0.5
    d, q, k, v = on_host(d_output).float(), *_on_host(query, key, value)
    d_query, d_key, d_value = map(torch.empty_like, (q, k, v))
    for a, b in _rows(query_ends, key_ends):
        d_query[a], d_key[b], d_value[b] = _gradients(d[a], q[a], k[b], v[b], window, scale)
    d_key, d_value = (each.unflatten(1, (key.shape[1], -1)).sum(dim=2) for each in (d_key, d_value))
    return tuple(on_device(gradient.to(query.dtype)) for gradient in (d_query, d_key, d_value))


register(aten._flash_attention_forward.default, "PrivateUse1", _forward)
register(aten._flash_attention_backward.default, "PrivateUse1", _backward)
