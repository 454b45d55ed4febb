"""Compiles the Triton kernels with no GPU, for an architecture such as 80 or gfx942. Prints their count."""

import sys

import triton
from nbutils.kernels.int8.linear.triton_backend import multiply, tile
from nbutils.kernels.int8.triton_backend import OPTIONS, find_scales, round_and_pack
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# Each dtype, scale dtype, width and layout appears at least once.
CASES = [
    ("float32", "float32", 8, "plain"),
    ("float16", "float32", 8, "plain"),
    ("bfloat16", "bfloat16", 4, "plain"),
    ("float16", "float16", 8, "sm70"),
    ("bfloat16", "bfloat16", 4, "sm70"),
    ("bfloat16", "bfloat16", 8, "sm80"),
    ("float16", "float16", 4, "sm80"),
]
SIZES = ("outputs", "inputs", "stride_n", "stride_k", "width", "groups")
ARCH = sys.argv[1]
IS_AMD = ARCH.startswith("gfx")
TARGET = GPUTarget("hip", ARCH, 64 if "gfx9" in ARCH else 32) if IS_AMD else GPUTarget("cuda", int(ARCH), 32)

compiled = 0
for index, (dtype, scale_dtype, bits, layout) in enumerate(CASES):
    constants = {"BITS": bits, "DTYPE": dtype, "SCALE_DTYPE": scale_dtype, "LAYOUT": layout}
    constants |= {"MAY_CLIP": layout != "plain", "BLOCK_N": 8, "BLOCK_K": 64}
    # At a launch, Triton turns each size that equals 1 into a constant.
    constants |= dict.fromkeys(SIZES if index % 2 == 0 and index else ["stride_k"], 1)
    types = {"out": "*i8", "weight": "*i32" if dtype == "float32" else "*i16"}
    types["scale"] = "*i32" if scale_dtype == "float32" else "*i16"
    for kernel in (find_scales, round_and_pack):
        used = {name: constants[name] for name in kernel.arg_names if name in constants}
        signature = {
            name: "constexpr" if name in used else types.get(name, "i32") for name in kernel.arg_names
        }
        asm = triton.compile(ASTSource(kernel, signature, used), TARGET, OPTIONS).asm
        # The interpreter cannot show these two: an approximate quotient, or tiny numbers flushed to zero.
        if IS_AMD:
            assert asm["hsaco"] and ARCH in asm["amdgcn"]
            assert "v_div_fixup_f32" in asm["amdgcn"] and "float_denorm_mode_32 3" in asm["amdgcn"]
        else:
            assert asm["cubin"] and f".target sm_{ARCH}" in asm["ptx"]
            assert "div.rn.f32" in asm["ptx"] and "div.full" not in asm["ptx"] and ".ftz" not in asm["ptx"]
        compiled += 1

for dtype, bits, rows, width in [
    ("bfloat16", 8, 1, 4096),
    ("float32", 4, 1, 7),
    ("float16", 4, 8, 128),
    ("bfloat16", 8, 128, 4096),
    ("float16", 8, 16, 4096),
    ("float32", 8, 8, 16),
]:
    used = {"INPUTS": 4096, "WIDTH": width, "BITS": bits, "DTYPE": dtype, "SCALE_DTYPE": dtype}
    is_tuned = not IS_AMD and int(ARCH) >= 80
    as_bits = dtype == "bfloat16" and not (is_tuned or IS_AMD)
    used |= tile(rows, width, dtype == "float32" or as_bits, is_tuned)
    used |= {"rows": 1, "bias": None} if rows == 1 else {}
    options = OPTIONS | {"num_warps": used.pop("num_warps", 4)}
    types = dict.fromkeys(("scale", "bias", "out"), "*i32" if dtype == "float32" else "*i16")
    types["x"] = "*i16" if as_bits else {"float32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16"}[dtype]
    types["codes"] = "*i8" if bits == 8 else "*u8"
    signature = {name: "constexpr" if name in used else types.get(name, "i32") for name in multiply.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}  # only then are loads buffered
    binary = triton.compile(ASTSource(multiply, signature, used, aligned), TARGET, options)
    assert binary.asm["hsaco" if IS_AMD else "cubin"]
    assert binary.metadata.shared <= {"80": 99, "90": 227}.get(ARCH, 64) * 1024  # sm86 has 99
    # Tensor cores for 16 bits, and never for float32, which they would round. AMD calls TF32 xf32.
    if IS_AMD:
        assert "xf32" not in binary.asm["amdgcn"]
    else:
        assert ("mma" in binary.asm["ptx"]) == (rows > 1 and dtype != "float32" and is_tuned)
    compiled += 1
print(compiled)
