//! A small vector trait, its implementations, and the dispatch that picks one at run time.
//!
//! The vector types are private to this module. A kernel meets them only as the type argument of
//! [`Kernel::run`], which [`Isa::run`] calls after checking the CPU. That is the safety argument
//! for every intrinsic in this module.
//!
//! Everything that a kernel calls with vectors must be `#[inline(always)]` and must not be a plain
//! closure, because only code that is inlined into the dispatcher is compiled with the dispatcher's
//! target features. To make a real function call, use `outlined!`.

use std::ops::{Add, Div, Mul, Sub};

/// Defines a vector type with its four arithmetic operators.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! vector_type {
    ($name:ident($raw:ty), $add:ident, $sub:ident, $mul:ident, $div:ident) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name($raw);
        vector_type!(@operator $name, Add, add, $add);
        vector_type!(@operator $name, Sub, sub, $sub);
        vector_type!(@operator $name, Mul, mul, $mul);
        vector_type!(@operator $name, Div, div, $div);
    };
    (@operator $name:ident, $operator:ident, $method:ident, $intrinsic:ident) => {
        impl std::ops::$operator for $name {
            type Output = Self;
            methods! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        }
    };
}

/// Defines inlined methods whose bodies call register-only intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! methods {
    ($(fn $name:ident($($arguments:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($arguments)*) -> $result {
            // SAFETY: the type is reachable only on a CPU that has its instructions.
            unsafe { $body }
        }
    )*};
}

/// Defines [`Vector::outlined`] for a type that needs these target features.
#[cfg(target_arch = "x86_64")]
macro_rules! needs_features {
    ($features:literal) => {
        #[inline(always)]
        fn outlined<R>(work: impl FnOnce() -> R) -> R {
            #[inline(never)]
            #[target_feature(enable = $features)]
            fn call<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: the type is reachable only on a CPU that has its instructions.
            unsafe { call(work) }
        }
    };
}

/// Compiles `$body` as a function of its own, with the vector type's target features. A large
/// routine that is inlined at every call takes minutes to compile.
macro_rules! outlined {
    ($vector:ty, $body:block) => {
        <$vector>::outlined(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use outlined;

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dispatch;
mod dtype;
mod isa;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

pub use dispatch::VectorKernel;
pub(crate) use dispatch::with_precision;
pub use dtype::DType;
pub use isa::{Isa, amd_family};

/// The lanes of the widest vector.
pub const MAX_LANES: usize = 16;

/// Room for a vector's lanes in any dtype.
#[repr(align(64))]
pub struct Bytes(pub [u8; MAX_LANES * 8]);

impl Bytes {
    pub const ZEROS: Self = Bytes([0; MAX_LANES * 8]);
}

/// A computation written once for every instruction set.
pub trait Kernel {
    type Output;
    /// Implementations must be `#[inline(always)]`.
    fn run<S: Simd>(self) -> Self::Output;
}

/// The vector types of one instruction set.
pub trait Simd {
    type F32: Vector<Scalar = f32>;
    type F64: Vector<Scalar = f64>;
}

pub trait Arithmetic:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
}

impl<T> Arithmetic for T where
    T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T> + Div<Output = T>
{
}

/// A type that kernels compute in: `f32` or `f64`.
pub trait Real: Arithmetic + Default + Send + Sync + 'static {
    const DTYPE: DType;
    type Vector<S: Simd>: Vector<Scalar = Self>;
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

/// `LANES` values of one [`Real`] type, laid out like an array of them.
pub trait Vector: Arithmetic + 'static {
    type Scalar: Real;
    const LANES: usize;
    /// The factor that [`Vector::scale`] divides by. The factor is 2 for types that build a power
    /// of two from exponent bits, so that results just below the largest float do not overflow
    /// early.
    const HEADROOM: f64 = 2.0;
    /// How many vectors wide a block of values held in registers may be: 4 with 32 registers, and 2
    /// with 16.
    const REGISTER_BLOCK: usize = 4;

    fn splat(value: Self::Scalar) -> Self;
    /// `self * factor + addend`, fused where the hardware can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Bitwise and.
    fn and(self, other: Self) -> Self;
    fn abs(self) -> Self;
    /// `then` where `self < bound`, and `otherwise` elsewhere, NaN included.
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self;
    /// Splits off the nearest integer `k`. Returns `self - k`, and `k` in the encoding that
    /// [`Vector::scale`] takes.
    fn split(self) -> (Self, Self);
    /// `self * 2^k / HEADROOM`, or 0 where that would be near or below the smallest normal.
    fn scale(self, k: Self) -> Self;
    /// [`Vector::split`] for values that are NaN or within [`math::MODERATE`] of 0. Together with
    /// [`Vector::scale_moderate`] it gives the same bits, without the guard against leaving the
    /// range of exponents.
    #[inline(always)]
    fn split_moderate(self) -> (Self, Self) {
        let is_single = Self::Scalar::DTYPE == DType::F32;
        if is_single { EXPONENT_32.split(self) } else { EXPONENT_64.split(self) }
    }
    #[inline(always)]
    fn scale_moderate(self, k: Self) -> Self {
        self.scale(k)
    }
    /// Interleaves the lanes: the first halves, then the second halves.
    fn zip(self, other: Self) -> (Self, Self);

    /// Runs an `#[inline(always)]` closure as a function of its own, with this type's instructions.
    #[inline(never)]
    fn outlined<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    /// Reads `LANES` adjacent values of any dtype.
    ///
    /// # Safety
    /// The values must be readable. No alignment is needed.
    #[inline(always)]
    unsafe fn read(from: *const u8, dtype: DType) -> Self {
        // SAFETY: the caller's promise.
        unsafe { read_lanes(from, dtype) }
    }

    /// Writes `LANES` adjacent values of any dtype, each rounded once, to nearest.
    ///
    /// # Safety
    /// The values must be writable. No alignment is needed.
    #[inline(always)]
    unsafe fn write(self, to: *mut u8, dtype: DType) {
        // SAFETY: the caller's promise.
        unsafe { write_lanes(self, to, dtype) }
    }

    /// Copies `count` bytes and pads them with zeros, so that [`Vector::read`] can read a partial
    /// vector.
    ///
    /// # Safety
    /// `count` bytes must be readable, and must fit in [`Bytes`].
    #[inline(always)]
    unsafe fn read_bytes(from: *const u8, count: usize) -> Bytes {
        let mut bytes = Bytes::ZEROS;
        // SAFETY: the caller's promise.
        unsafe { bytes.0.as_mut_ptr().copy_from_nonoverlapping(from, count) };
        bytes
    }

    /// Writes the first `count` of `bytes`.
    ///
    /// # Safety
    /// `count` bytes must be writable, and must fit in [`Bytes`].
    #[inline(always)]
    unsafe fn write_bytes(bytes: &Bytes, to: *mut u8, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(bytes.0.as_ptr(), count) }
    }

    #[inline(always)]
    fn constant(value: f64) -> Self {
        Self::splat(Self::Scalar::from_f64(value))
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::constant(0.0)
    }

    /// Transposes the square made of the first `LANES` vectors.
    #[inline(always)]
    fn transpose(square: &mut [Self; MAX_LANES]) {
        let half = Self::LANES / 2;
        for _ in 0..Self::LANES.ilog2() {
            let before = *square;
            for i in 0..half {
                (square[2 * i], square[2 * i + 1]) = before[i].zip(before[i + half]);
            }
        }
    }

    /// Lane `i` of the result is the sum of the lanes of `vectors[i]`.
    #[inline(always)]
    fn sum_each(vectors: &[Self]) -> Self {
        let mut sums = [Self::zero(); MAX_LANES];
        sums[..Self::LANES].copy_from_slice(&vectors[..Self::LANES]);
        for round in 1..=Self::LANES.ilog2() {
            let half = Self::LANES >> round;
            for i in 0..half {
                let (low, high) = sums[i].zip(sums[i + half]);
                sums[i] = low + high;
            }
        }
        sums[0]
    }

    /// The vector whose lane `i` is `i`.
    #[inline(always)]
    fn indices() -> Self {
        let indices: [Self::Scalar; MAX_LANES] = std::array::from_fn(|i| Real::from_f64(i as f64));
        Self::load(&indices)
    }

    /// The sum of the lanes.
    #[inline(always)]
    fn sum(self) -> f64 {
        self.lanes()[..Self::LANES].iter().map(|lane| lane.to_f64()).sum()
    }

    /// The first `LANES` values of a slice.
    #[inline(always)]
    fn load(from: &[Self::Scalar]) -> Self {
        // SAFETY: the slicing checks the length, and a vector is laid out like its lanes.
        unsafe { from[..Self::LANES].as_ptr().cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    fn store(self, to: &mut [Self::Scalar]) {
        let to = to[..Self::LANES].as_mut_ptr();
        // SAFETY: as in `load`.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn lanes(self) -> [Self::Scalar; MAX_LANES] {
        let mut lanes = [Self::Scalar::default(); MAX_LANES];
        self.store(&mut lanes);
        lanes
    }
}

/// [`Vector::read`] for dtypes that have no conversion instruction.
#[inline(always)]
unsafe fn read_lanes<V: Vector>(from: *const u8, dtype: DType) -> V {
    if dtype == V::Scalar::DTYPE {
        // SAFETY: `LANES` scalars are readable, and a vector is laid out like its lanes.
        return unsafe { from.cast::<V>().read_unaligned() };
    }
    let mut lanes = [V::Scalar::default(); MAX_LANES];
    for i in 0..V::LANES {
        // SAFETY: `LANES` values are readable.
        lanes[i] = Real::from_f64(unsafe { dtype.read(from.add(i * dtype.size())) });
    }
    V::load(&lanes)
}

/// [`Vector::write`] for dtypes that have no conversion instruction.
#[inline(always)]
unsafe fn write_lanes<V: Vector>(vector: V, to: *mut u8, dtype: DType) {
    if dtype == V::Scalar::DTYPE {
        // SAFETY: `LANES` scalars are writable, and a vector is laid out like its lanes.
        return unsafe { to.cast::<V>().write_unaligned(vector) };
    }
    let lanes = vector.lanes();
    for i in 0..V::LANES {
        // SAFETY: `LANES` values are writable.
        unsafe { dtype.write(to.add(i * dtype.size()), lanes[i].to_f64()) };
    }
}

/// Constants for building `2^(k-1)` from exponent bits.
struct Exponent {
    /// The limits of `k`: `low` gives the bits of 0, and `high` gives the bits of infinity.
    low: f64,
    high: f64,
    /// Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
    magic: f64,
}

const EXPONENT_32: Exponent =
    Exponent { low: -126.0, high: 129.0, magic: (3u64 << 22) as f64 + 126.0 };
const EXPONENT_64: Exponent =
    Exponent { low: -1022.0, high: 1025.0, magic: (3u64 << 51) as f64 + 1022.0 };

impl Exponent {
    /// [`Vector::split`] of a value already clamped to `low..=high`.
    #[inline(always)]
    fn split<V: Vector>(&self, x: V) -> (V, V) {
        let exponent = x + V::constant(self.magic);
        (x - (exponent - V::constant(self.magic)), exponent)
    }
}

/// Prefetches a line into the second-level cache. Any address is allowed, since it is never
/// dereferenced.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!(
            "prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags)
        );
    }
    let _ = address;
}
