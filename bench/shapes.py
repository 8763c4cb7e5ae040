"""The parameter shapes of the benchmarked models."""

Shape = tuple[int, ...]


def gpt2_matrices() -> list[Shape]:
    """GPT-2 small's 48 hidden matrices: 85M parameters."""
    return [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12


def gpt2() -> list[Shape]:
    """All of GPT-2 small: 148 tensors, 124M parameters."""
    biases = [(shape[0],) for shape in gpt2_matrices()]
    return [(50257, 768), (1024, 768), *gpt2_matrices(), *biases, *[(768,)] * 50]


def moe_matrices() -> list[Shape]:
    """Four layers of width 512, each with attention and 32 gated experts in stacks: 55M parameters."""
    return [*[(512, 512)] * 4, (32, 256, 512), (32, 256, 512), (32, 512, 256)] * 4


def moe() -> list[Shape]:
    return [(32000, 512), *moe_matrices(), *[(32, 512), (512,), (512,)] * 4]


def lora() -> list[Shape]:
    """Rank-16 adapters on the seven projections of Llama-3-8B's 32 layers: 448 tensors, 42M parameters."""
    attention = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096)]
    projections = [*attention, (14336, 4096), (14336, 4096), (4096, 14336)]
    return [shape for fan_out, fan_in in projections for shape in [(16, fan_in), (fan_out, 16)]] * 32


def resnet101() -> list[Shape]:
    """314 tensors, two thirds of them short vectors: 45M parameters."""
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 23), (512, 3)]:
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    norms = [(shape[0],) for shape in convolutions] * 2
    return [*convolutions, *norms, (1000, 2048), (1000,)]


def small_tensors(count: int) -> list[Shape]:
    return [(32, 32)] * count


def llama3_70b_matrices() -> list[tuple[Shape, int]]:
    """560 matrices, each with the dimension that tensor parallelism shards."""
    attention = [((8192, 8192), 0), ((1024, 8192), 0), ((1024, 8192), 0), ((8192, 8192), 1)]
    return [*attention, ((28672, 8192), 0), ((28672, 8192), 0), ((8192, 28672), 1)] * 80


def deepseek_v3_matrices() -> tuple[list[Shape], list[Shape]]:
    """488 dense matrices, and 174 stacks of 256 experts."""

    def mlp(hidden: int) -> list[Shape]:
        return [(hidden, 7168), (hidden, 7168), (7168, hidden)]

    attention = [(1536, 7168), (24576, 1536), (576, 7168), (32768, 512), (7168, 16384)]
    return attention * 61 + mlp(18432) * 3 + mlp(2048) * 58, [(256, *shape) for shape in mlp(2048)] * 58


def llama3_8b_matrices(layers: int = 32) -> list[Shape]:
    attention = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096)]
    return [*attention, (14336, 4096), (14336, 4096), (4096, 14336)] * layers


def llama3_8b() -> list[Shape]:
    return [(128256, 4096), *llama3_8b_matrices(), *[(4096,)] * 65, (128256, 4096)]


def qwen3_30b_matrices(layers: int = 48) -> list[Shape]:
    """Qwen3-30B-A3B: attention and 128 small gated experts in each layer."""
    attention = [(4096, 2048), (512, 2048), (512, 2048), (2048, 4096)]
    return [*attention, (128, 768, 2048), (128, 768, 2048), (128, 2048, 768)] * layers


def qwen3_30b() -> list[Shape]:
    others = [(128, 2048), (2048,), (2048,), (128,), (128,)] * 48
    return [(151936, 2048), *qwen3_30b_matrices(), *others, (2048,), (151936, 2048)]
