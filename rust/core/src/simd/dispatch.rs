//! Chooses between `f32` and `f64` arithmetic, so that no operator has to.
//!
//! An operator's task implements [`VectorKernel`] and is run by [`Isa::run_for`]. If the code
//! around the tasks also depends on the precision, as sums over tasks do, it is made generic,
//! called through [`with_precision!`], and runs each task by [`Isa::run_as`].

use std::marker::PhantomData;

use super::{DType, Isa, Kernel, Real, Simd, Vector};

/// Evaluates `$body` with the type `$real` bound to the precision that inputs of this dtype are
/// computed in: `f64` for float64, and `f32` for the rest.
macro_rules! with_precision {
    ($dtype:expr, $real:ident => $body:expr) => {
        match $dtype {
            $crate::simd::DType::F64 => {
                type $real = f64;
                $body
            }
            _ => {
                type $real = f32;
                $body
            }
        }
    };
}
pub(crate) use with_precision;

/// A computation written once for every instruction set and both precisions.
pub trait VectorKernel {
    /// The result when the arithmetic is in `T`.
    type Output<T: Real>;
    /// Implementations must be `#[inline(always)]`, like [`Kernel::run`].
    fn run<V: Vector>(&self) -> Self::Output<V::Scalar>;
}

/// A [`VectorKernel`] whose precision has been chosen.
struct InPrecision<K, T>(K, PhantomData<T>);

impl<K: VectorKernel, T: Real> Kernel for InPrecision<K, T> {
    type Output = K::Output<T>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Self::Output {
        self.0.run::<T::Vector<S>>()
    }
}

impl Isa {
    /// Runs `kernel` on vectors of `T`.
    pub fn run_as<T: Real, K: VectorKernel>(self, kernel: K) -> K::Output<T> {
        self.run(InPrecision(kernel, PhantomData::<T>))
    }

    /// Runs `kernel` in the precision for inputs of this dtype.
    pub fn run_for<K, R>(self, dtype: DType, kernel: K) -> R
    where
        K: VectorKernel<Output<f32> = R, Output<f64> = R>,
    {
        with_precision!(dtype, T => self.run_as::<T, K>(kernel))
    }
}
