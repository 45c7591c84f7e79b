"""The part of a kernel library that ONNX Runtime calls: `RegisterCustomOps` and its one `OrtCustomOp`."""

import platform

from llvmlite import binding, ir

from archc.codegen.cpu.calls import FAILURES, c_function
from archc.codegen.cpu.dialect import ADDRESS, I8, I32, I64, external
from archc.codegen.cpu.host import API_VERSION
from archc.codegen.cpu.processors import PROCESSORS, Processor

DOMAIN = "archc"
OPERATOR = "Run"
ONLINE_PROCESSORS = 84  # for `sysconf`
CREATE_STATUS, CREATE_DOMAIN, ADD_TO_DOMAIN, ADD_DOMAIN = 0, 26, 27, 28  # indices in the OrtApi table
FAIL, INVALID_ARGUMENT, VARIADIC = 1, 2, 2
AT_HWCAP, AT_HWCAP2 = 16, 26  # for `getauxval`: the words in which Linux reports an Arm processor's instructions
ARM_BITS = {"atomics": (AT_HWCAP, 8), "asimddp": (AT_HWCAP, 20), "bf16": (AT_HWCAP2, 14)}
EAX, EBX, ECX = range(3)
X86_BITS = {  # where `cpuid` reports each: its leaf, subleaf, register and bit
    "fma": (1, 0, ECX, 12),
    "f16c": (1, 0, ECX, 29),
    "avx2": (7, 0, EBX, 5),
    "bmi2": (7, 0, EBX, 8),
    "avx512f": (7, 0, EBX, 16),
    "avx512dq": (7, 0, EBX, 17),
    "avx512bw": (7, 0, EBX, 30),
    "avx512vl": (7, 0, EBX, 31),
    "avx512_vnni": (7, 0, ECX, 11),
    "avx512_bf16": (7, 1, EAX, 5),
}
NULL = ADDRESS(None)


def registration(kernels: list[str], host: str, processor: Processor) -> ir.Module:
    """`kernels` has the symbol of each kernel that a step can name, and `host` is that of `host.compute`.

    The operator takes and gives any number of tensors of any types; the graph declares what they are.
    """
    module = ir.Module()
    create, (_, api, _, kernel) = c_function(module, "create", ADDRESS, *[ADDRESS] * 3, ADDRESS.as_pointer())
    create.store(api, kernel)  # the only state that a node has is the table of functions
    create.ret(NULL)
    zero, one, variadic = (_returning(module, I64(n)) for n in (0, 1, VARIADIC))
    processors = ir.GlobalVariable(module, I64, "processors")
    processors.initializer, processors.linkage = I64(1), "internal"

    b, (options, base) = c_function(module, "RegisterCustomOps", ADDRESS, ADDRESS, ADDRESS)
    b.store(external(b, "sysconf", I64, I32(ONLINE_PROCESSORS)), processors)
    api = _call(b, base, 0, I32(API_VERSION))
    domain = b.alloca(ADDRESS)
    if processor.arm or platform.machine() == processor.machine:  # llvmlite assembles `cpuid` only on x86
        _refuse_lesser_processor(b, api, processor)
    _checked(b, _call(b, api, CREATE_DOMAIN, _text(module, DOMAIN), domain))
    table = [
        *(NULL, _returning(module, _text(module, OPERATOR)), zero),  # CreateKernel, GetName, the provider: the CPU's
        *(zero, one, zero, one),  # the inputs' type and count, and the outputs'
        *(NULL, zero, variadic, variadic, zero),  # KernelCompute, KernelDestroy, characteristics, memory type
        *(one, zero, one, zero),  # the inputs' least arity and homogeneity, and the outputs'
        *(create.function.bitcast(ADDRESS), _compute(module, host, kernels, processors), NULL),  # no shape inference
        *(one, one, *[NULL] * 4),  # first and last versions; no aliasing hints
    ]
    operator = _global(module, ir.Constant.literal_struct([I32(API_VERSION), *table]))
    _checked(b, _call(b, api, ADD_TO_DOMAIN, b.load(domain), operator))
    b.ret(_call(b, api, ADD_DOMAIN, options, b.load(domain)))
    for function in module.functions:
        if function.blocks and function is not b.function:
            function.linkage = "internal"
    return module


def _refuse_lesser_processor(b: ir.IRBuilder, api: ir.Value, processor: Processor) -> None:
    """Fail to register if the processor lacks an instruction, which would otherwise kill the host at its first step."""
    has, plainest = (_arm_has, "aarch64") if processor.arm else (_x86_has, "avx2")
    for flag in reversed(processor.flags):
        with b.if_then(b.not_(has(b, flag)), likely=False):
            remedy = "with --target onnx" if flag in PROCESSORS[plainest].flags else f"with --cpu {plainest}"
            message = (
                f"archc: this processor lacks {flag}, which a bundle for --cpu {processor.name} needs; "
                f"build it again on this machine, or {remedy}"
            )
            b.ret(_call(b, api, CREATE_STATUS, I32(FAIL), _text(b.module, message)))


def _arm_has(b: ir.IRBuilder, flag: str) -> ir.Value:
    word, bit = ARM_BITS[flag]
    return _is_set(b, external(b, "getauxval", I64, I64(word)), bit)


def _x86_has(b: ir.IRBuilder, flag: str) -> ir.Value:
    binding.initialize_native_asmparser()
    leaf, subleaf, register, bit = X86_BITS[flag]
    cpuid = ir.FunctionType(ir.LiteralStructType([I32] * 4), [I32, I32])
    registers = b.asm(cpuid, "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", [I32(leaf), I32(subleaf)], side_effect=True)
    return _is_set(b, b.extract_value(registers, register), bit)


def _is_set(b: ir.IRBuilder, word: ir.Value, bit: int) -> ir.Value:
    return b.icmp_unsigned("!=", b.and_(word, word.type(1 << bit)), word.type(0))


def _compute(module: ir.Module, host: str, symbols: list[str], processors: ir.GlobalVariable) -> ir.Constant:
    failures = _global(module, ir.Constant.literal_array([_text(module, message or "") for message in FAILURES]))
    functions = [ir.Function(module, ir.FunctionType(ir.VoidType(), [ADDRESS]), symbol) for symbol in symbols]
    kernels = _global(module, ir.Constant.literal_array([function.bitcast(ADDRESS) for function in functions]))
    b, (api, context) = c_function(module, "compute", ADDRESS, ADDRESS, ADDRESS)
    outcome = external(b, host, I64, api, b.ptrtoint(context, I64), b.ptrtoint(kernels, I64), b.load(processors))
    with b.if_then(b.icmp_unsigned("<", b.sub(outcome, I64(1)), I64(len(FAILURES) - 1)), likely=False):
        message = b.load(b.gep(b.bitcast(failures, ADDRESS.as_pointer()), [outcome]))
        b.ret(_call(b, api, CREATE_STATUS, I32(INVALID_ARGUMENT), message))
    b.ret(b.inttoptr(outcome, ADDRESS))
    return b.function.bitcast(ADDRESS)


def _call(b: ir.IRBuilder, table: ir.Value, index: int, *operands: ir.Value) -> ir.Value:
    kind = ir.FunctionType(ADDRESS, [operand.type for operand in operands]).as_pointer()
    return b.call(b.load(b.gep(b.bitcast(table, kind.as_pointer()), [I64(index)])), operands)


def _checked(b: ir.IRBuilder, status: ir.Value) -> None:
    with b.if_then(b.icmp_unsigned("!=", status, NULL), likely=False):
        b.ret(status)


def _returning(module: ir.Module, value: ir.Constant) -> ir.Constant:
    b, _ = c_function(module, "constant", value.type)
    b.ret(value)
    return b.function.bitcast(ADDRESS)


def _global(module: ir.Module, value: ir.Constant) -> ir.Constant:
    variable = ir.GlobalVariable(module, value.type, module.get_unique_name("data"))
    variable.initializer, variable.linkage, variable.global_constant = value, "internal", True
    return variable.bitcast(ADDRESS)


def _text(module: ir.Module, text: str) -> ir.Constant:
    data = bytearray(text.encode() + b"\0")
    return _global(module, ir.ArrayType(I8, len(data))(data))
