import torch

from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.weights import Fp8, Int4


def noise(device, *shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def relative_error(got, wanted):
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())


def random_int4(device, num_outputs, num_inputs, group_size, dtype=torch.float16):
    generator = torch.Generator().manual_seed(1)
    groups = (num_outputs, num_inputs // group_size)
    codes = torch.randint(16, (num_outputs, num_inputs), generator=generator)
    scales = torch.rand(groups, generator=generator).to(dtype)
    zeros = torch.randint(16, groups, generator=generator)
    return Int4.pack(*(t.to(device) for t in (codes, scales, zeros))), (codes, scales, zeros)


def random_fp8(device, num_outputs, num_inputs, group_size, dtype=torch.bfloat16):
    codes = (100 * noise("cpu", num_outputs, num_inputs, seed=1)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = noise("cpu", num_outputs, num_inputs // group_size, seed=2, dtype=dtype).abs() / 64
    return Fp8.pack(codes.to(device), scales.to(device)), (codes, scales, torch.zeros_like(scales))


RANDOM_PACKED = {4: random_int4, 8: random_fp8}  # by the bits of a weight


def product(x, weight, low_rank=None, **options):
    """In fp32: rounding to bf16 would hide nearly every change in the order of a sum."""
    out = torch.full((len(x), weight.shape[0]), torch.nan, device=x.device)
    for_device(x.device).matmul(x, weight, out, low_rank, **options)
    return out
