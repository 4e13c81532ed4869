"""Philox and the step, written from their definitions in Python integers and numpy float64."""

import math

import numpy as np

MASK = 2**32 - 1


def philox(counter, key):
    counter, key = list(counter), list(key)
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) & MASK, (key[1] + 0xBB67AE85) & MASK]
    return counter


def words(seed, sample_id, step, stream, count):
    """The layout of docs/file-formats.md."""
    tail = (step, sample_id & MASK, (sample_id >> 32) * 2**16 + stream)
    key = (seed & MASK, seed >> 32)
    return [word for block in range(-(-count // 4)) for word in philox((block, *tail), key)]


def normals(seed, sample_id, step, stream, count):
    bits, values = words(seed, sample_id, step, stream, count), []
    for radius_word, angle_word in zip(bits[::2], bits[1::2], strict=True):
        uniform = float(np.float32(radius_word >> 1) + np.float32(0.5)) / 2**31
        radius, angle = math.sqrt(-2 * math.log(uniform)), 2 * math.pi * angle_word / 2**32
        values += [radius * math.cos(angle), radius * math.sin(angle)]
    return np.array(values[:count])


def uniforms(seed, sample_id, step, stream, count):
    return (np.array(words(seed, sample_id, step, stream, count)[:count]) >> 8) / 2**24


def signs(seed, sample_id, step, stream, count):
    bits = words(seed, sample_id, step, stream, -(-count // 32))
    return np.array([-1.0 if bits[i // 32] >> i % 32 & 1 else 1.0 for i in range(count)])


def step(coefficients, x, out, uncond, z, history):
    """The outputs for one sample."""
    guidance, p, q, bound, _ = coefficients[:5]
    if uncond is not None:
        out = guidance * out + (1 - guidance) * uncond
    inputs = np.stack([x, out, np.clip(p * x + q * out, -bound, bound), z, *history])
    return np.reshape(coefficients[5:], (-1, len(inputs))) @ inputs
