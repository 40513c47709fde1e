//! 128-bit vectors, which every 64-bit Arm CPU has.

use std::arch::aarch64::*;

use super::{DType, EXPONENT_32, EXPONENT_64, Simd, Vector, read_lanes, write_lanes};

pub struct Neon;

impl Simd for Neon {
    type F32 = F32x4;
    type F64 = F64x2;
}

vector_type! { F32x4(float32x4_t), vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32 }
vector_type! { F64x2(float64x2_t), vaddq_f64, vsubq_f64, vmulq_f64, vdivq_f64 }

impl Vector for F32x4 {
    type Scalar = f32;
    const LANES: usize = 4;

    methods! {
        fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        fn mul_add(self, b: Self, c: Self) -> Self { Self(vfmaq_f32(c.0, self.0, b.0)) }
        fn and(self, other: Self) -> Self {
            let bits = vandq_u32(vreinterpretq_u32_f32(self.0), vreinterpretq_u32_f32(other.0));
            Self(vreinterpretq_f32_u32(bits))
        }
        fn abs(self) -> Self { Self(vabsq_f32(self.0)) }
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f32(vcltq_f32(self.0, bound.0), then.0, otherwise.0))
        }
        fn split(self) -> (Self, Self) {
            // `vmaxq` and `vminq` propagate NaN.
            let x = vmaxq_f32(Self::constant(EXPONENT_32.low).0, self.0);
            EXPONENT_32.split(Self(vminq_f32(Self::constant(EXPONENT_32.high).0, x)))
        }
        fn scale(self, k: Self) -> Self {
            self * Self(vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(k.0))))
        }
        fn zip(self, other: Self) -> (Self, Self) {
            (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0)))
        }
    }

    #[inline(always)]
    unsafe fn read(from: *const u8, dtype: DType) -> Self {
        // SAFETY: each arm reads 4 values of `dtype`.
        unsafe {
            match dtype {
                DType::BF16 => {
                    let halves = from.cast::<uint16x4_t>().read_unaligned();
                    Self(vreinterpretq_f32_u32(vshll_n_u16::<16>(halves)))
                }
                _ => read_lanes(from, dtype),
            }
        }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut u8, dtype: DType) {
        // SAFETY: each arm writes 4 values of `dtype`.
        unsafe {
            match dtype {
                DType::BF16 => {
                    let bits = vreinterpretq_u32_f32(self.0);
                    let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
                    let rounded = vaddq_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
                    // A NaN becomes all ones, which is a NaN in bfloat16 too.
                    let high = vshrn_n_u32::<16>(vornq_u32(rounded, vceqq_f32(self.0, self.0)));
                    to.cast::<uint16x4_t>().write_unaligned(high)
                }
                _ => write_lanes(self, to, dtype),
            }
        }
    }
}

impl Vector for F64x2 {
    type Scalar = f64;
    const LANES: usize = 2;

    methods! {
        fn splat(value: f64) -> Self { Self(vdupq_n_f64(value)) }
        fn mul_add(self, b: Self, c: Self) -> Self { Self(vfmaq_f64(c.0, self.0, b.0)) }
        fn and(self, other: Self) -> Self {
            let bits = vandq_u64(vreinterpretq_u64_f64(self.0), vreinterpretq_u64_f64(other.0));
            Self(vreinterpretq_f64_u64(bits))
        }
        fn abs(self) -> Self { Self(vabsq_f64(self.0)) }
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f64(vcltq_f64(self.0, bound.0), then.0, otherwise.0))
        }
        fn split(self) -> (Self, Self) {
            let x = vmaxq_f64(Self::constant(EXPONENT_64.low).0, self.0);
            EXPONENT_64.split(Self(vminq_f64(Self::constant(EXPONENT_64.high).0, x)))
        }
        fn scale(self, k: Self) -> Self {
            self * Self(vreinterpretq_f64_u64(vshlq_n_u64::<52>(vreinterpretq_u64_f64(k.0))))
        }
        fn zip(self, other: Self) -> (Self, Self) {
            (Self(vzip1q_f64(self.0, other.0)), Self(vzip2q_f64(self.0, other.0)))
        }
    }
}
