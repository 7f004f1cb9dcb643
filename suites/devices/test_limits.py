"""What a device's kernels and libraries refuse, or offer, unlike the CPU's."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.ranks(1, continuous=True)


def labels(image):
    return torch.zeros_like(image[:, 0], dtype=torch.long)


NONDETERMINISTIC = {
    "pool": lambda image: functional.adaptive_avg_pool2d(image, 2).sum().backward(),
    "antialias": lambda image: (
        functional.interpolate(image, 2, mode="bicubic", antialias=True).sum().backward()
    ),
    "loss": lambda image: functional.cross_entropy(image, labels(image)),
    "median": lambda image: image.median(2),
    "histc": lambda image: image.detach().histc(),
    "bincount": lambda image: labels(image).flatten().bincount(image.detach().flatten()),
}


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", NONDETERMINISTIC)
def test_deterministic_mode_refuses_atomic_sums(device, deterministic, name):
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        NONDETERMINISTIC[name](torch.ones(1, 1, 5, 5, device=device, requires_grad=True))


def test_deterministic_mode_takes_other_arguments(device, deterministic):
    image = torch.ones(1, 1, 5, 5, device=device)
    assert functional.cross_entropy(image, labels(image), reduction="none").sum() == 0
    assert labels(image).flatten().bincount().tolist() == [25]
    assert image.median() == 1


def test_deterministic_mode_refuses_some_reductions(cuda, deterministic):
    table, index = torch.ones(2, 2, device=cuda, requires_grad=True), torch.eye(2).long().to(cuda)
    table.scatter_reduce(0, index, table, "amax")
    functional.embedding_bag(index, table, mode="sum").sum().backward()
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        table.scatter_reduce(0, index, table, "prod")
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        functional.embedding_bag(index, table, mode="max").sum().backward()


def test_kernels_that_take_no_halves(cuda):
    floats = torch.ones(2, device=cuda)
    assert torch.igamma(floats.half(), floats).dtype == torch.float32
    for function in (torch.histc, torch.angle, lambda x: torch.igamma(x, x)):
        function(floats)
        with pytest.raises(RuntimeError, match="not implemented for 'Half'"):
            function(floats.half())


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_cudnn_has_no_backward_in_eval_mode(cuda, kind):
    layer, batch = kind(2, 2, device=cuda).eval(), torch.ones(3, 1, 2, device=cuda)
    output = layer(batch)[0]
    torch.autograd.grad(output.sum(), output)  # this stops before the layer
    packed = layer(nn.utils.rnn.pack_padded_sequence(batch, [3]))[0].data
    for result in (output, packed):
        with pytest.raises(RuntimeError, match="only be called in training mode"):
            result.sum().backward()
    with torch.backends.cudnn.flags(enabled=False):
        layer(batch)[0].sum().backward()


def test_fused_adam_needs_its_state_in_the_parameters_layout(device):
    layer = nn.Conv2d(2, 2, 3, device=device)
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    layer(torch.ones(1, 2, 3, 3, device=device)).sum().backward()
    optimizer.step()
    layer.to(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="same dtype, device, and layout"):
        optimizer.step()


def test_the_scaler_takes_no_bfloat16(cuda):
    weight, scaler = nn.Parameter(torch.ones(2, device=cuda).bfloat16()), torch.GradScaler("cuda")
    scaler.scale(weight.sum()).backward()
    with pytest.raises(RuntimeError, match="not implemented for 'BFloat16'"):
        scaler.step(torch.optim.SGD([weight]))


def test_efficient_attention_needs_a_mask_of_the_querys_dtype(cuda):
    query, mask = torch.ones(1, 1, 8, 8, device=cuda).half(), torch.zeros(8, 8, device=cuda)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        with torch.autocast("cuda"):
            functional.scaled_dot_product_attention(query, query, query, mask)
        with pytest.raises(RuntimeError, match="invalid dtype for bias"):
            functional.scaled_dot_product_attention(query, query, query, mask)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_an_fft_of_halves_needs_a_power_of_two(cuda):
    signal = torch.ones(3, 8, device=cuda).half()
    spectrum = torch.fft.rfft(signal)
    assert torch.fft.irfft(spectrum).tolist() == signal.tolist()
    for transform in (lambda: torch.fft.rfft(signal, 6), lambda: torch.fft.irfft(spectrum, 6)):
        with pytest.raises(RuntimeError, match="powers of two"):
            transform()


def test_the_sizes_of_an_int8_product(cuda):
    ones = torch.ones(32, 32, dtype=torch.int8, device=cuda)
    assert torch._int_mm(ones, ones.t()).eq(32).all()
    with pytest.raises(RuntimeError, match="greater than 16"):
        torch._int_mm(ones[:16], ones.t())
    with pytest.raises(RuntimeError, match="multiple of 8"):
        torch._int_mm(ones, ones[:4].t())


@pytest.mark.filterwarnings("ignore:.*experimental feature")
def test_cudas_libraries_can_be_asked_for(cuda):
    assert torch.backends.cudnn.version() >= 90000
    blas = torch.backends.cuda.preferred_blas_library
    linalg = torch.backends.cuda.preferred_linalg_library
    before = blas(), linalg()
    try:
        blas("cublaslt")
        linalg("cusolver")
        unit = torch.eye(2, device=cuda)
        assert torch.linalg.svdvals(unit @ unit, driver="gesvd").tolist() == [1, 1]
    finally:
        blas(before[0])
        linalg(before[1])
