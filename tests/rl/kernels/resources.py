"""What a launch needs of a card, as Triton's compiler works it out. No card is needed."""

from dataclasses import dataclass

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.nvidia.compiler import get_ptx_version_from_options

from tests.dry_card import dry_driver

MAX_REGISTERS = 65536  # of a block
MAX_THREAD_REGISTERS = 255
FEATURES = {  # the operations that only some cards have, and the major versions of those cards
    "ttng.async_tma": {9, 10, 12},
    "ttng.warp_group_dot": {9},
    "ttng.tc_gen5": {10},
    "griddepcontrol": {9, 10, 12},
    "launch_pdl": {9, 10, 12},
}


@dataclass(frozen=True)
class Needs:
    shared_memory: int
    tensor_memory_columns: int
    registers: int  # the most that the assembler may give its threads
    features: frozenset[str]

    def beyond(self, card):
        """What the card does not have of these needs, in words."""
        limits = {
            "bytes of shared memory": (self.shared_memory, card.shared_memory_per_block_optin),
            "tensor-memory columns": (self.tensor_memory_columns, card.tensor_memory_columns),
            "registers": (self.registers, MAX_REGISTERS),
        }
        too_much = [f"{needed} {unit} of {limit}" for unit, (needed, limit) in limits.items() if needed > limit]
        lacking = [feature for feature in sorted(self.features) if card.major not in FEATURES[feature]]
        return too_much + lacking


def specialization(launch, card):
    """By parameter, what Triton compiles into the kernel: a type, with a constant's value or an alignment."""
    *_, binder = launch.kernel.device_caches[card]
    arguments, specialized, _ = binder(**launch.arguments)
    return dict(zip(arguments, specialized, strict=True))


def _source(launch, card):
    """The kernel and the options that a real launch would hand to the compiler."""
    *_, backend, binder = launch.kernel.device_caches[card]
    arguments, specialized, _ = binder(**launch.arguments)
    options, signature, constants, attributes = launch.kernel._pack_args(
        backend, launch.options, arguments, specialized, None
    )
    return launch.kernel.ASTSource(launch.kernel, signature, constants, attributes), options, backend


def _features(ttgir, options):
    used = {feature for feature in FEATURES if feature in ttgir}
    return frozenset(used | {"launch_pdl"} if options.launch_pdl else used)


def _registers(num_warps, options):
    return 32 * num_warps * (options.maxnreg or MAX_THREAD_REGISTERS)


def allocate(launch, card):
    """Compile only until memory is allocated, which leaves out LLVM and the assembler."""
    with dry_driver(card):
        source, options, backend = _source(launch, card)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        codegen = backend.get_codegen_implementation(options)
        module = source.make_ir(card.target, options, codegen, backend.get_module_map(), context)

    stages = {}
    backend.add_stages(stages, options, source.language)
    for name in ("ttir", "ttgir"):
        if name in stages:
            module = stages[name](module, {})
    features = _features(str(module), options)

    # These are the passes with which Triton's next stage begins.
    arch = card.target.arch
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, arch, get_ptx_version_from_options(options, arch))
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")
    return Needs(
        shared_memory=module.get_int_attr("ttg.shared"),
        tensor_memory_columns=module.get_int_attr("ttg.tensor_memory_size"),
        registers=_registers(module.get_int_attr("ttg.total-num-warps"), options),
        features=features,
    )


def assemble(launch, card):
    """Compile to the binary, as a real launch does. The assembler refuses any instruction that the card lacks."""
    with dry_driver(card):
        source, options, _ = _source(launch, card)
        compiled = triton.compile(source, card.target, vars(options))
    return Needs(
        shared_memory=compiled.metadata.shared,
        tensor_memory_columns=compiled.metadata.tmem_size,
        registers=_registers(compiled.metadata.num_warps, options),
        features=_features(compiled.asm["ttgir"], options),
    )
