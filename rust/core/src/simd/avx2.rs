//! 256-bit vectors, with FMA and F16C.

use std::arch::x86_64::*;

use super::{
    DType, EXPONENT_32, EXPONENT_64, Kernel, MAX_LANES, Simd, Vector, math, read_lanes, write_lanes,
};

pub struct Avx2;

impl Simd for Avx2 {
    type F32 = F32x8;
    type F64 = F64x4;
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Avx2>()
}

vector_type! { F32x8(__m256), _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps }
vector_type! { F64x4(__m256d), _mm256_add_pd, _mm256_sub_pd, _mm256_mul_pd, _mm256_div_pd }

impl F32x8 {
    #[inline(always)]
    pub(super) fn raw(self) -> __m256 {
        self.0
    }

    #[inline(always)]
    pub(super) fn from_raw(raw: __m256) -> Self {
        Self(raw)
    }

    methods! {
        // Within each 128-bit half, interleaves `self` and `other`, and adds the low result to the
        // high.
        fn fold(self, other: Self) -> Self {
            Self(_mm256_unpacklo_ps(self.0, other.0)) + Self(_mm256_unpackhi_ps(self.0, other.0))
        }
        fn widen(halves: __m128i, dtype: DType) -> Self {
            if dtype == DType::F16 {
                return Self(_mm256_cvtph_ps(halves));
            }
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves))))
        }
        fn narrow(self, dtype: DType) -> __m128i {
            if dtype == DType::F16 {
                return _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0);
            }
            let bits = _mm256_castps_si256(self.0);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
            // For a NaN the mask is all ones, which is a NaN in bfloat16 too.
            let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0));
            let high = _mm256_srli_epi32::<16>(_mm256_or_si256(rounded, nan));
            _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256::<1>(high))
        }
    }
}

impl Vector for F32x8 {
    type Scalar = f32;
    const LANES: usize = 8;
    const REGISTER_BLOCK: usize = 2;

    needs_features!("avx2,fma,f16c");

    methods! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn mul_add(self, b: Self, c: Self) -> Self { Self(_mm256_fmadd_ps(self.0, b.0, c.0)) }
        fn and(self, other: Self) -> Self { Self(_mm256_and_ps(self.0, other.0)) }
        fn abs(self) -> Self { Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)) }
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            let below = _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, bound.0);
            Self(_mm256_blendv_ps(otherwise.0, then.0, below))
        }
        fn split(self) -> (Self, Self) {
            // `max` and `min` return their second operand if it is NaN, so NaN passes through.
            let x = _mm256_max_ps(Self::constant(EXPONENT_32.low).0, self.0);
            EXPONENT_32.split(Self(_mm256_min_ps(Self::constant(EXPONENT_32.high).0, x)))
        }
        fn scale(self, k: Self) -> Self {
            self * Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(k.0))))
        }
        fn zip(self, other: Self) -> (Self, Self) {
            let (a, b) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            (Self(_mm256_permute2f128_ps::<0x20>(a, b)), Self(_mm256_permute2f128_ps::<0x31>(a, b)))
        }
        // Shuffles across the 128-bit halves are slow, and the default `transpose` makes them in
        // every round.
        fn transpose(square: &mut [Self; MAX_LANES]) -> () {
            for _ in 0..2 {
                let before = *square;
                for i in [0, 1, 4, 5] {
                    let (a, b, to) = (before[i].0, before[i + 2].0, i + i % 2);
                    square[to] = Self(_mm256_unpacklo_ps(a, b));
                    square[to + 1] = Self(_mm256_unpackhi_ps(a, b));
                }
            }
            for i in 0..4 {
                let (a, b) = (square[i].0, square[i + 4].0);
                square[i] = Self(_mm256_permute2f128_ps::<0x20>(a, b));
                square[i + 4] = Self(_mm256_permute2f128_ps::<0x31>(a, b));
            }
        }
        fn sum_each(vectors: &[Self]) -> Self {
            let mut sums = [Self::zero().0; 2];
            for i in 0..2 {
                let even = vectors[4 * i].fold(vectors[4 * i + 2]);
                sums[i] = even.fold(vectors[4 * i + 1].fold(vectors[4 * i + 3])).0;
            }
            let low = Self(_mm256_permute2f128_ps::<0x20>(sums[0], sums[1]));
            low + Self(_mm256_permute2f128_ps::<0x31>(sums[0], sums[1]))
        }
    }

    #[inline(always)]
    unsafe fn read(from: *const u8, dtype: DType) -> Self {
        // SAFETY: each arm reads 8 values of `dtype`.
        unsafe {
            match dtype {
                DType::F16 | DType::BF16 => Self::widen(_mm_loadu_si128(from.cast()), dtype),
                _ => read_lanes(from, dtype),
            }
        }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut u8, dtype: DType) {
        // SAFETY: each arm writes 8 values of `dtype`.
        unsafe {
            match dtype {
                DType::F16 | DType::BF16 => _mm_storeu_si128(to.cast(), self.narrow(dtype)),
                _ => write_lanes(self, to, dtype),
            }
        }
    }
}

impl Vector for F64x4 {
    type Scalar = f64;
    const LANES: usize = 4;
    const REGISTER_BLOCK: usize = 2;

    needs_features!("avx2,fma,f16c");

    methods! {
        fn splat(value: f64) -> Self { Self(_mm256_set1_pd(value)) }
        fn mul_add(self, b: Self, c: Self) -> Self { Self(_mm256_fmadd_pd(self.0, b.0, c.0)) }
        fn and(self, other: Self) -> Self { Self(_mm256_and_pd(self.0, other.0)) }
        fn abs(self) -> Self { Self(_mm256_andnot_pd(_mm256_set1_pd(-0.0), self.0)) }
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            let below = _mm256_cmp_pd::<_CMP_LT_OQ>(self.0, bound.0);
            Self(_mm256_blendv_pd(otherwise.0, then.0, below))
        }
        fn split(self) -> (Self, Self) {
            let x = _mm256_max_pd(Self::constant(EXPONENT_64.low).0, self.0);
            EXPONENT_64.split(Self(_mm256_min_pd(Self::constant(EXPONENT_64.high).0, x)))
        }
        fn scale(self, k: Self) -> Self {
            self * Self(_mm256_castsi256_pd(_mm256_slli_epi64::<52>(_mm256_castpd_si256(k.0))))
        }
        fn zip(self, other: Self) -> (Self, Self) {
            let (a, b) = (_mm256_unpacklo_pd(self.0, other.0), _mm256_unpackhi_pd(self.0, other.0));
            (Self(_mm256_permute2f128_pd::<0x20>(a, b)), Self(_mm256_permute2f128_pd::<0x31>(a, b)))
        }
    }

    #[inline(always)]
    unsafe fn read(from: *const u8, dtype: DType) -> Self {
        // SAFETY: each arm reads 4 values of `dtype`.
        unsafe {
            let narrow = match dtype {
                DType::F64 => return read_lanes(from, dtype),
                DType::F32 => _mm_loadu_ps(from.cast()),
                _ => _mm256_castps256_ps128(F32x8::widen(_mm_loadu_si64(from), dtype).0),
            };
            Self(_mm256_cvtps_pd(narrow))
        }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut u8, dtype: DType) {
        // SAFETY: each arm writes 4 values of `dtype`.
        unsafe {
            let narrow = _mm256_cvtpd_ps(math::round_for(self, dtype).0);
            match dtype {
                DType::F64 => write_lanes(self, to, dtype),
                DType::F32 => _mm_storeu_ps(to.cast(), narrow),
                _ => _mm_storeu_si64(to, F32x8(_mm256_zextps128_ps256(narrow)).narrow(dtype)),
            }
        }
    }
}
