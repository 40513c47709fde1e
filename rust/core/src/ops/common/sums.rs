//! Gradients that are sums over several tasks.

use crate::array::{Output, View};
use crate::simd::Real;

/// A row-major matrix in which the tasks' shares of a gradient are added up.
#[derive(Clone)]
pub struct GradientSums<T> {
    values: Vec<T>,
    shape: [usize; 2],
}

impl<T: Real> GradientSums<T> {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let mut sums =
            GradientSums { values: vec![T::default(); rows * columns], shape: [rows, columns] };
        sums.output().prefer_huge_pages();
        sums
    }

    pub fn view(&self) -> View<'_> {
        View::new(&self.values, &self.shape)
    }

    pub fn row(&mut self, row: usize) -> &mut [T] {
        &mut self.values[row * self.shape[1]..][..self.shape[1]]
    }

    pub fn output(&mut self) -> Output<'_> {
        Output::new(&mut self.values, &self.shape)
    }

    /// Adds `part` to the rows from `first` on.
    pub fn add(&mut self, first: usize, part: &Self) {
        for (total, &value) in self.values[first * self.shape[1]..].iter_mut().zip(&part.values) {
            *total = *total + value;
        }
    }

    pub fn write(&self, output: &Output) {
        for (row, values) in self.values.chunks(self.shape[1].max(1)).enumerate() {
            output.set_row(row, values);
        }
    }
}
