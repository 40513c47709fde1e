//! 512-bit vectors. `vreduce` and `vscalef` do the range reduction of exp with no clamping.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Bytes, DType, Kernel, MAX_LANES, Simd, Vector, avx2, math, read_lanes, write_lanes};

pub struct Avx512;

impl Simd for Avx512 {
    type F32 = F32x16;
    type F64 = F64x8;
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl")]
pub fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Avx512>()
}

vector_type! { F32x16(__m512), _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps }
vector_type! { F64x8(__m512d), _mm512_add_pd, _mm512_sub_pd, _mm512_mul_pd, _mm512_div_pd }

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

/// Defines the methods that both vector types share. A masked load or store never touches the bytes
/// outside its mask.
macro_rules! shared_methods {
    () => {
        #[inline(always)]
        fn split_moderate(self) -> (Self, Self) {
            self.split()
        }

        #[inline(always)]
        unsafe fn read_bytes(from: *const u8, count: usize) -> Bytes {
            // SAFETY: the masks cover `count` bytes.
            unsafe {
                let [low, high] = masks(count);
                let low = _mm512_maskz_loadu_epi8(low, from.cast());
                transmute([low, _mm512_maskz_loadu_epi8(high, from.wrapping_add(64).cast())])
            }
        }

        #[inline(always)]
        unsafe fn write_bytes(bytes: &Bytes, to: *mut u8, count: usize) {
            let ([low, high], from) = (masks(count), bytes.0.as_ptr().cast::<__m512i>());
            // SAFETY: the masks cover `count` bytes, and `bytes` is two aligned vectors.
            unsafe {
                _mm512_mask_storeu_epi8(to.cast(), low, *from);
                if high != 0 {
                    _mm512_mask_storeu_epi8(to.add(64).cast(), high, *from.add(1));
                }
            }
        }
    };
}

/// A bit for each of the first `count` of 128 bytes.
#[inline(always)]
fn masks(count: usize) -> [u64; 2] {
    let bits = !u128::MAX.unbounded_shl(count as u32);
    [bits as u64, (bits >> 64) as u64]
}

impl F32x16 {
    // `zip_within` is `zip` within each 128-bit quarter. `unzip_quarters` returns the even quarters
    // of both vectors, and then the odd quarters.
    methods! {
        fn zip_within(self, other: Self) -> (Self, Self) {
            (Self(_mm512_unpacklo_ps(self.0, other.0)), Self(_mm512_unpackhi_ps(self.0, other.0)))
        }
        fn unzip_quarters(self, other: Self) -> (Self, Self) {
            let even = _mm512_shuffle_f32x4::<0b10_00_10_00>(self.0, other.0);
            (Self(even), Self(_mm512_shuffle_f32x4::<0b11_01_11_01>(self.0, other.0)))
        }
    }
}

impl Vector for F32x16 {
    type Scalar = f32;
    const LANES: usize = 16;
    const HEADROOM: f64 = 1.0;

    needs_features!("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl");
    shared_methods!();

    methods! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn mul_add(self, b: Self, c: Self) -> Self { Self(_mm512_fmadd_ps(self.0, b.0, c.0)) }
        fn and(self, other: Self) -> Self { Self(_mm512_and_ps(self.0, other.0)) }
        fn abs(self) -> Self { Self(_mm512_abs_ps(self.0)) }
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            let below = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, bound.0);
            Self(_mm512_mask_blend_ps(below, otherwise.0, then.0))
        }
        fn split(self) -> (Self, Self) {
            let fraction = Self(_mm512_reduce_ps::<NEAREST>(self.0));
            (fraction, self - fraction)
        }
        fn scale(self, k: Self) -> Self {
            let normal = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(k.0, _mm512_set1_ps(-125.0));
            Self(_mm512_maskz_scalef_ps(normal, self.0, k.0))
        }
        fn scale_moderate(self, k: Self) -> Self { Self(_mm512_scalef_ps(self.0, k.0)) }
        fn zip(self, other: Self) -> (Self, Self) {
            let low = transmute::<[i32; 16], __m512i>(
                [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23],
            );
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (
                Self(_mm512_permutex2var_ps(self.0, low, other.0)),
                Self(_mm512_permutex2var_ps(self.0, high, other.0)),
            )
        }
    }

    // The permute in `zip` overwrites an operand, so each use also costs a copy. These shuffles
    // need none.
    #[inline(always)]
    fn transpose(square: &mut [Self; MAX_LANES]) {
        for _ in 0..2 {
            let before = *square;
            for i in [0, 1, 4, 5, 8, 9, 12, 13] {
                (square[i + i % 2], square[i + i % 2 + 1]) = before[i].zip_within(before[i + 2]);
            }
        }
        for _ in 0..2 {
            let before = *square;
            for i in [0, 1, 2, 3, 8, 9, 10, 11] {
                let to = i % 4 + i / 8 * 4;
                (square[to], square[to + 8]) = before[i].unzip_quarters(before[i + 4]);
            }
        }
    }

    #[inline(always)]
    fn sum_each(vectors: &[Self]) -> Self {
        let mut sums = [Self::zero(); 4];
        for i in 0..4 {
            let (a, b) = vectors[4 * i].zip_within(vectors[4 * i + 2]);
            let (c, d) = vectors[4 * i + 1].zip_within(vectors[4 * i + 3]);
            let (low, high) = (a + b).zip_within(c + d);
            sums[i] = low + high;
        }
        let ((a, b), (c, d)) = (sums[0].unzip_quarters(sums[1]), sums[2].unzip_quarters(sums[3]));
        let (even, odd) = (a + b).unzip_quarters(c + d);
        even + odd
    }

    #[inline(always)]
    unsafe fn read(from: *const u8, dtype: DType) -> Self {
        // SAFETY: each arm reads 16 values of `dtype`.
        unsafe {
            match dtype {
                DType::F16 => Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))),
                DType::BF16 => {
                    let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                    Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide)))
                }
                _ => read_lanes(from, dtype),
            }
        }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut u8, dtype: DType) {
        // SAFETY: each arm writes 16 values of `dtype`.
        unsafe {
            let halves = match dtype {
                DType::F16 => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0),
                DType::BF16 => {
                    let bits = _mm512_castps_si512(self.0);
                    let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
                    let bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
                    let number = _mm512_cmp_ps_mask::<_CMP_ORD_Q>(self.0, self.0);
                    let nan = _mm512_set1_epi32(0x7fc0_0000);
                    let rounded = _mm512_mask_add_epi32(nan, number, bits, bias);
                    _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded))
                }
                _ => return write_lanes(self, to, dtype),
            };
            _mm256_storeu_si256(to.cast(), halves);
        }
    }
}

impl Vector for F64x8 {
    type Scalar = f64;
    const LANES: usize = 8;
    const HEADROOM: f64 = 1.0;

    needs_features!("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl");
    shared_methods!();

    methods! {
        fn splat(value: f64) -> Self { Self(_mm512_set1_pd(value)) }
        fn mul_add(self, b: Self, c: Self) -> Self { Self(_mm512_fmadd_pd(self.0, b.0, c.0)) }
        fn and(self, other: Self) -> Self { Self(_mm512_and_pd(self.0, other.0)) }
        fn abs(self) -> Self { Self(_mm512_abs_pd(self.0)) }
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            let below = _mm512_cmp_pd_mask::<_CMP_LT_OQ>(self.0, bound.0);
            Self(_mm512_mask_blend_pd(below, otherwise.0, then.0))
        }
        fn split(self) -> (Self, Self) {
            let fraction = Self(_mm512_reduce_pd::<NEAREST>(self.0));
            (fraction, self - fraction)
        }
        fn scale(self, k: Self) -> Self {
            let normal = _mm512_cmp_pd_mask::<_CMP_NLT_UQ>(k.0, _mm512_set1_pd(-1021.0));
            Self(_mm512_maskz_scalef_pd(normal, self.0, k.0))
        }
        fn scale_moderate(self, k: Self) -> Self { Self(_mm512_scalef_pd(self.0, k.0)) }
        fn zip(self, other: Self) -> (Self, Self) {
            let low = transmute::<[i64; 8], __m512i>([0, 8, 1, 9, 2, 10, 3, 11]);
            let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
            (
                Self(_mm512_permutex2var_pd(self.0, low, other.0)),
                Self(_mm512_permutex2var_pd(self.0, high, other.0)),
            )
        }
    }

    #[inline(always)]
    unsafe fn read(from: *const u8, dtype: DType) -> Self {
        // SAFETY: each arm reads 8 values of `dtype`.
        unsafe {
            match dtype {
                DType::F64 => read_lanes(from, dtype),
                _ => Self(_mm512_cvtps_pd(avx2::F32x8::read(from, dtype).raw())),
            }
        }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut u8, dtype: DType) {
        // SAFETY: each arm writes 8 values of `dtype`.
        unsafe {
            match dtype {
                DType::F64 => write_lanes(self, to, dtype),
                _ => {
                    let narrow = _mm512_cvtpd_ps(math::round_for(self, dtype).0);
                    avx2::F32x8::from_raw(narrow).write(to, dtype)
                }
            }
        }
    }
}
