"""Lists quantized stacks of experts as the tensors of single experts, which is how most checkpoints store them.

transformers can save a layer's FP8 experts as it holds them: `experts.gate_up_proj` with `gate_up_proj_scale_inv`.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from lockstep.rl.errors import UserError
from lockstep.rl.formats.quantization.format import Format
from lockstep.rl.formats.safetensors_files import StoredTensor
from lockstep.rl.model.names import Shape

STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
MODULES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def unstack_experts(headers: Mapping[str, StoredTensor], form: Format) -> dict[str, StoredTensor]:
    """Replace each stack that has scales, and its scales, by ranges of their bytes."""
    unstacked = dict(headers)
    for name, codes in headers.items():
        scales_name = name + form.SCALES.removeprefix("weight")
        stack = STACK.fullmatch(name)
        if stack is None or scales_name not in headers:
            continue
        parent, kind = stack.groups()
        num_experts = codes.shape[0] if len(codes.shape) == 3 else 0
        for part, stored in ((form.CODES, unstacked.pop(name)), (form.SCALES, unstacked.pop(scales_name))):
            for expert, module, piece in _pieces(stored, num_experts, MODULES[kind]):
                piece_name = f"{parent}.{expert}.{module}.{part}"
                unstacked[piece_name] = replace(piece, name=piece_name)
    return unstacked


def _pieces(stack: StoredTensor, num_experts: int, modules: tuple[str, ...]) -> Iterator[tuple[int, str, StoredTensor]]:
    """Divide a stack by expert, and each expert's rows by module. A single row of scales serves all its modules."""
    expert_shape = stack.shape[1:]
    num_rows = math.prod(expert_shape[:1])
    num_parts = 1 if num_rows == 1 else len(modules)
    if num_experts == 0 or stack.shape[:1] != (num_experts,) or num_rows % num_parts:
        wanted = f"{' and '.join(modules)} of each expert"
        raise UserError(f"{stack.file}: {stack.name} is {list(stack.shape)}, which does not divide into the {wanted}.")
    shape: Shape = expert_shape if num_parts == 1 else (num_rows // num_parts, *expert_shape[1:])
    num_bytes = stack.num_bytes // (num_experts * num_parts)
    for expert in range(num_experts):
        for index, module in enumerate(modules):
            offset = stack.offset + (expert * num_parts + index % num_parts) * num_bytes
            yield expert, module, replace(stack, shape=shape, offset=offset, num_bytes=num_bytes)
