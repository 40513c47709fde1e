//! Vectors of one lane, for CPUs with no supported instruction set.

use super::{DType, EXPONENT_32, EXPONENT_64, Real, Simd, Vector};

pub struct Scalar;

impl Simd for Scalar {
    type F32 = f32;
    type F64 = f64;
}

macro_rules! scalar {
    ($float:ty, $name:ident, $exponent:ident) => {
        impl Real for $float {
            const DTYPE: DType = DType::$name;
            type Vector<S: Simd> = S::$name;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
        }

        impl Vector for $float {
            type Scalar = Self;
            const LANES: usize = 1;

            #[inline(always)]
            fn splat(value: Self) -> Self {
                value
            }
            // Not fused, because without the instruction a fused multiply-add is a slow library
            // call.
            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                self * factor + addend
            }
            #[inline(always)]
            fn and(self, other: Self) -> Self {
                Self::from_bits(self.to_bits() & other.to_bits())
            }
            #[inline(always)]
            fn abs(self) -> Self {
                <$float>::abs(self)
            }
            #[inline(always)]
            fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
                if self < bound { then } else { otherwise }
            }
            #[inline(always)]
            fn split(self) -> (Self, Self) {
                $exponent.split(self.clamp($exponent.low as Self, $exponent.high as Self))
            }
            #[inline(always)]
            fn scale(self, k: Self) -> Self {
                self * Self::from_bits(k.to_bits() << (Self::MANTISSA_DIGITS - 1))
            }
            #[inline(always)]
            fn zip(self, other: Self) -> (Self, Self) {
                (self, other)
            }
        }
    };
}

scalar!(f32, F32, EXPONENT_32);
scalar!(f64, F64, EXPONENT_64);
