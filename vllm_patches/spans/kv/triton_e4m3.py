"""Conversions between float32 and fp8 e4m3 (`torch.float8_e4m3fn`) in integer arithmetic.

Triton refuses the type on NVIDIA GPUs before sm_89, such as the A100. A byte has a sign, 4 bits of exponent
with a bias of 7, and 3 of mantissa. Under 2**-6 it counts steps of 2**-9. It has no infinity, and 0x7F and
0xFF are NaN. AMD's `float8_e4m3fnuz` has another bias and another NaN, and must not come through here.
"""

import triton
import triton.language as tl


@triton.jit
def decode(byte: tl.tensor) -> tl.tensor:
    bits = byte.to(tl.int32)
    magnitude = bits & 0x7F
    # float32 has 20 more bits of mantissa, and a bias that is 120 higher.
    normal = (magnitude << 20) + (120 << 23)
    subnormal = (magnitude.to(tl.float32) * (1 / 512)).to(tl.int32, bitcast=True)
    result = tl.where(magnitude < 8, subnormal, tl.where(magnitude == 0x7F, 0x7FC00000, normal))
    return (result | (bits >> 7 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def encode(number: tl.tensor) -> tl.tensor:
    """To the nearest, with ties to even. Numbers beyond 448 become 448."""
    bits = number.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    # Just under half a step, and the rest of that half if the last bit that stays is odd. A carry out of the
    # mantissa raises the exponent, as it should.
    normal = (magnitude - (120 << 23) + 0x7FFFF + (magnitude >> 20 & 1)) >> 20
    # At 2**14, float32 itself counts steps of 2**-9, so the addition does the rounding.
    subnormal = (tl.abs(number) + 16384.0).to(tl.int32, bitcast=True) & 0xF
    result = tl.where(magnitude < (121 << 23), subnormal, tl.minimum(normal, 0x7E))
    result = tl.where(magnitude > 0x7F800000, 0x7F, result)
    return (result | (bits >> 24 & 0x80)).to(tl.uint8)
