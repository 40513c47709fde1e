//! Elementary functions on vectors. The tests below hold each to its stated error.

use std::f64::consts::{LN_2, LOG2_E};

use super::{DType, Real, Vector};

/// Minimax fit of `2^f` on `[-1/2, 1/2]`. The constant term is exactly 1, because an error in a
/// decay near 1 compounds over the whole sequence.
const EXP2_32: [f64; 6] = [
    1.0,
    0.693_147_003_650_665_3,
    0.240_222_558_379_173_28,
    0.055_507_216_602_563_86,
    0.009_670_853_614_807_129,
    0.001_326_583_442_278_206_3,
];

/// Taylor series of `2^f`.
const EXP2_64: [f64; 14] = {
    let (mut terms, mut i) = ([1.0; 14], 1);
    while i < terms.len() {
        terms[i] = terms[i - 1] * LN_2 / i as f64;
        i += 1;
    }
    terms
};

/// Minimax fit of `2 atanh(s) / s` in `s²`, for `s` up to 1/3.
const ATANH_32: [f64; 5] = [
    2.0,
    0.666_664_183_139_801,
    0.400_215_268_135_070_8,
    0.280_018_001_794_815_06,
    0.280_120_223_760_604_86,
];

/// Taylor series of `2 atanh(s) / s` in `s²`.
const ATANH_64: [f64; 17] = {
    let (mut terms, mut i) = ([0.0; 17], 0);
    while i < terms.len() {
        terms[i] = 2.0 / (2 * i + 1) as f64;
        i += 1;
    }
    terms
};

#[inline(always)]
fn is_single<V: Vector>() -> bool {
    V::Scalar::DTYPE == DType::F32
}

#[inline(always)]
fn polynomial<V: Vector, const K: usize>(x: [V; K], terms: &[f64], factor: f64) -> [V; K] {
    let mut sums = [V::constant(terms[terms.len() - 1] * factor); K];
    for i in (0..terms.len() - 1).rev() {
        for k in 0..K {
            sums[k] = sums[k].mul_add(x[k], V::constant(terms[i] * factor));
        }
    }
    sums
}

/// `2^x`, within 2 epsilons, relative. Exactly 1 at 0, and never denormal.
#[inline(always)]
pub fn exp2<V: Vector>(x: V) -> V {
    exp2_all([x])[0]
}

/// [`exp2`] of each vector, with their stages interleaved. Computed one after another, the long
/// chains of dependent operations would fill the processor's queue and leave its units idle.
#[inline(always)]
pub fn exp2_all<V: Vector, const K: usize>(x: [V; K]) -> [V; K] {
    powers::<V, K, false>(x)
}

/// `2^x` is a normal number for any `x` of less than this magnitude.
pub const MODERATE: f64 = 124.0;

#[inline(always)]
fn powers<V: Vector, const K: usize, const IS_MODERATE: bool>(mut x: [V; K]) -> [V; K] {
    let terms: &[f64] = if is_single::<V>() { &EXP2_32 } else { &EXP2_64 };
    let mut exponents = x;
    for k in 0..K {
        (x[k], exponents[k]) = if IS_MODERATE { x[k].split_moderate() } else { x[k].split() };
    }
    let mut sums = polynomial(x, terms, V::HEADROOM);
    for k in 0..K {
        let (sum, exponent) = (sums[k], exponents[k]);
        sums[k] = if IS_MODERATE { sum.scale_moderate(exponent) } else { sum.scale(exponent) };
    }
    sums
}

/// `2^(dt a)` for each `a`.
#[inline(always)]
pub fn decays<V: Vector, const K: usize>(dt: V, a: &[V; K]) -> [V; K] {
    decays_if::<V, K, false>(dt, a)
}

/// Like [`decays`], and quicker with `IS_MODERATE`, which promises that every exponent is within
/// [`MODERATE`] of 0.
#[inline(always)]
pub fn decays_if<V: Vector, const K: usize, const IS_MODERATE: bool>(dt: V, a: &[V; K]) -> [V; K] {
    let mut exponents = *a;
    for k in 0..K {
        exponents[k] = dt * a[k];
    }
    powers::<V, K, IS_MODERATE>(exponents)
}

/// The maximum of `largest` and `|x|`. A NaN in `x` is ignored.
#[inline(always)]
pub fn larger<V: Vector>(largest: V, x: V) -> V {
    largest.if_below(x.abs(), x.abs(), largest)
}

/// `x sigmoid(x)` and its derivative. The sigmoid is within `3 + |x|` epsilons, relative.
#[inline(always)]
pub fn silu<V: Vector>(x: V) -> (V, V) {
    let ([value], [slope]) = silu_all(&[x]);
    (value, slope)
}

/// [`silu`] of each vector, with their stages interleaved as in [`exp2_all`].
#[inline(always)]
pub fn silu_all<V: Vector, const K: usize>(x: &[V; K]) -> ([V; K], [V; K]) {
    let (one, mut values) = (V::constant(1.0), *x);
    for k in 0..K {
        values[k] = x[k] * V::constant(-LOG2_E);
    }
    let mut slopes = exp2_all(values);
    for k in 0..K {
        let gate = one / (one + slopes[k]);
        values[k] = x[k] * gate;
        slopes[k] = values[k].mul_add(one - gate, gate);
    }
    (values, slopes)
}

/// `log(1 + e^x)` and its derivative, each within `3 + |x|` epsilons, relative, also for very
/// negative `x`. A derivative that is not used costs nothing.
#[inline(always)]
pub fn softplus_all<V: Vector, const K: usize>(x: [V; K]) -> ([V; K], [V; K]) {
    // log(1 + w) = 2 atanh(w / (2 + w)), which never forms 1 + w.
    let (mut s, mut squares, mut slopes, one) = (x, x, x, V::constant(1.0));
    for k in 0..K {
        s[k] = x[k].abs() * V::constant(-LOG2_E);
    }
    s = exp2_all(s);
    for k in 0..K {
        slopes[k] = x[k].if_below(V::zero(), s[k], one) / (one + s[k]);
        s[k] = s[k] / (V::constant(2.0) + s[k]);
        squares[k] = s[k] * s[k];
    }
    let terms: &[f64] = if is_single::<V>() { &ATANH_32 } else { &ATANH_64 };
    let mut sums = polynomial(squares, terms, 1.0);
    for k in 0..K {
        sums[k] = sums[k].mul_add(s[k], x[k].if_below(V::zero(), V::zero(), x[k]));
    }
    (sums, slopes)
}

/// Multiplies each `y` by `silu(z)`.
#[inline(always)]
pub fn gate_all<V: Vector, const K: usize>(y: &mut [V; K], z: &[V; K]) {
    let mut exponents = *z;
    for k in 0..K {
        exponents[k] = z[k] * V::constant(-LOG2_E);
    }
    let powers = exp2_all(exponents);
    for k in 0..K {
        y[k] = y[k] * (z[k] / (V::constant(1.0) + powers[k]));
    }
}

/// Replaces values within a factor of 1,000 of the denormal range by 0. A decaying state would
/// otherwise stick there, where many CPUs run 15 to 20 times slower.
#[inline(always)]
pub fn flush_all<V: Vector>(vectors: &mut [V]) {
    let tiny = if is_single::<V>() { 1e-35 } else { 1e-305 };
    for x in vectors {
        // Selecting 0 instead would compile to a masked store, which is very slow on AMD's AVX2.
        *x = *x - x.abs().if_below(V::constant(tiny), *x, V::zero());
    }
}

/// Rounds to the precision of a 16-bit `dtype`, so that narrowing through `f32` rounds only once.
#[inline(always)]
pub(crate) fn round_for<V: Vector<Scalar = f64>>(x: V, dtype: DType) -> V {
    let (fraction_bits, smallest_normal) = match dtype {
        DType::F16 => (10, half::f16::MIN_POSITIVE.to_f64_const()),
        DType::BF16 => (7, half::bf16::MIN_POSITIVE.to_f64_const()),
        _ => return x,
    };
    let (low, high) = (V::splat(smallest_normal), V::splat(1e200));
    let power = x.and(V::splat(f64::INFINITY));
    let power = power.if_below(low, low, power.if_below(high, power, high));
    let magic = power * V::splat((3u64 << (51 - fraction_bits)) as f64);
    (x + magic) - magic
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Isa, Kernel, Simd};

    /// Returns exp2, sigmoid and softplus of one value.
    struct Evaluate<T>(T);

    impl<T: Real> Kernel for Evaluate<T> {
        type Output = [f64; 3];
        #[inline(always)]
        fn run<S: Simd>(self) -> [f64; 3] {
            let x = T::Vector::<S>::splat(self.0);
            let ([softplus], [sigmoid]) = softplus_all([x]);
            [exp2(x).lanes(), sigmoid.lanes(), softplus.lanes()].map(|v| v[0].to_f64())
        }
    }

    struct Silu<T>(T);

    impl<T: Real> Kernel for Silu<T> {
        type Output = f64;
        #[inline(always)]
        fn run<S: Simd>(self) -> f64 {
            silu(T::Vector::<S>::splat(self.0)).0.lanes()[0].to_f64()
        }
    }

    fn check_bounds<T: Real>(epsilon: f64, reach: f64) {
        for isa in Isa::available() {
            for i in -20_000..=20_000 {
                let x = T::from_f64((i as f64 / 20_000.0).powi(3) * reach);
                let (got, x) = (isa.run(Evaluate(x)), x.to_f64());
                let softplus = x.max(0.0) + (-x.abs()).exp().ln_1p();
                let want = [x.exp2(), 1.0 / (1.0 + (-x).exp()), softplus];
                for (f, bound) in [2.0, 3.0 + x.abs(), 3.0 + x.abs()].into_iter().enumerate() {
                    let error = (got[f] / want[f] - 1.0).abs() / epsilon;
                    assert!(error <= bound, "{isa:?} function {f} at {x}: {error}");
                }
                let error = (isa.run(Silu(T::from_f64(x))) - x * want[1]).abs() / epsilon;
                assert!(error <= (3.5 + x.abs()) * (x * want[1]).abs(), "{isa:?} silu at {x}");
            }
        }
    }

    #[test]
    fn errors_are_within_the_stated_bounds() {
        check_bounds::<f32>(f32::EPSILON as f64, 85.0);
        check_bounds::<f64>(f64::EPSILON, 700.0);
    }

    /// Returns whether a decay is the same with and without `IS_MODERATE`.
    struct Moderate<T>(T);

    impl<T: Real> Kernel for Moderate<T> {
        type Output = bool;
        #[inline(always)]
        fn run<S: Simd>(self) -> bool {
            let (x, one) = (T::Vector::<S>::splat(self.0), [T::Vector::<S>::constant(1.0)]);
            let quick = decays_if::<_, 1, true>(x, &one)[0].lanes()[0].to_f64();
            let usual = decays(x, &one)[0].lanes()[0].to_f64();
            quick == usual || (quick.is_nan() && usual.is_nan())
        }
    }

    #[test]
    fn moderate_exponents_need_no_guard() {
        for isa in Isa::available() {
            for x in (-999..=999).map(|i| i as f64 / 999.0 * MODERATE).chain([f64::NAN]) {
                assert!(isa.run(Moderate(x)) && isa.run(Moderate(x as f32)), "{isa:?} at {x}");
            }
        }
    }

    fn check_extremes<T: Real>(largest: f64) {
        for isa in Isa::available() {
            let at = |x: f64| isa.run(Evaluate(T::from_f64(x)));
            assert_eq!(at(0.0)[..2], [1.0, 0.5]);
            for huge in [5e3, 1e30, f64::INFINITY] {
                assert_eq!(at(huge), [f64::INFINITY, 1.0, T::from_f64(huge).to_f64()]);
                assert_eq!(at(-huge), [0.0; 3]);
            }
            assert!(at(f64::NAN).iter().all(|value| value.is_nan()));
            assert!((at(largest)[0] / largest.exp2() - 1.0).abs() < 1e-6);
            assert_eq!(at(-largest)[0], 0.0);
        }
    }

    #[test]
    fn extremes_are_right() {
        check_extremes::<f32>(127.875);
        check_extremes::<f64>(1023.875);
    }

    struct Shuffles;

    impl Shuffles {
        #[inline(always)]
        fn check<V: Vector>() {
            let values: Vec<V::Scalar> = (0..256).map(|i| Real::from_f64(i as f64)).collect();
            let mut square = [V::zero(); 16];
            for i in 0..16 {
                square[i] = V::load(&values[16 * i..]);
            }
            let sums = V::sum_each(&square).lanes();
            V::transpose(&mut square);
            for i in 0..V::LANES {
                let want: usize = (0..V::LANES).map(|j| 16 * i + j).sum();
                assert_eq!(sums[i].to_f64(), want as f64);
                for j in 0..V::LANES {
                    assert_eq!(square[i].lanes()[j].to_f64(), (16 * j + i) as f64);
                }
            }
        }
    }

    impl Kernel for Shuffles {
        type Output = ();
        #[inline(always)]
        fn run<S: Simd>(self) {
            Self::check::<S::F32>();
            Self::check::<S::F64>();
        }
    }

    #[test]
    fn shuffles_move_the_right_lanes() {
        Isa::available().for_each(|isa| isa.run(Shuffles));
    }
}
