"""Random GGUF weights of any type. The gguf package can unpack the K types, but not pack them."""

import gguf
import numpy

# The place of each type's float16 scales in a block, and about the size of a value that they multiply.
_SCALES = {
    **{"Q4_0": ([0], 5), "Q4_1": ([0, 1], 9), "Q5_0": ([0], 9), "Q5_1": ([0, 1], 18), "Q8_0": ([0], 74)},
    **{"Q2_K": ([40, 41], 18), "Q3_K": ([54], 43), "Q4_K": ([0, 1], 320), "Q5_K": ([0, 1], 660), "Q6_K": ([104], 1370)},
}


def random_packed(name, rows, columns, seed=0):
    """Bytes as [rows, bytes in a row], whose values have about the size of a trained layer's."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    random, (places, typical) = numpy.random.default_rng(seed), _SCALES[name]
    blocks = random.integers(0, 256, (rows * columns // values, size), dtype=numpy.uint8)
    signs = random.choice([-1, 1], (len(blocks), len(places)))
    blocks.view(numpy.float16)[:, places] = signs * random.uniform(0.5, 1.5, signs.shape) / typical / columns**0.5
    return blocks.reshape(rows, -1)
