//! Centred sums of squares and products, which merge without losing digits.

use faer::{MatMut, MatRef};

use crate::runtime::error::Result;
use crate::runtime::memory;

/// Column means, each kept as one of the column's values plus an offset. Differences of two means
/// near 1e9 then keep the precision of the offsets, and a constant column has no variance at all.
#[derive(Debug, Clone, PartialEq)]
pub struct Mean {
    pub origin: Vec<f64>,
    pub offset: Vec<f64>,
}

impl Mean {
    pub fn values(&self) -> Vec<f64> {
        self.origin.iter().zip(&self.offset).map(|(a, b)| a + b).collect()
    }

    /// Moves each mean `share` of the way to `other`, and returns the whole distances.
    fn approach(&mut self, other: &Mean, share: f64) -> Vec<f64> {
        let step = |i| {
            let distance = (other.origin[i] - self.origin[i]) + (other.offset[i] - self.offset[i]);
            self.offset[i] += share * distance;
            distance
        };
        (0..other.origin.len()).map(step).collect()
    }
}

/// The sufficient statistics for least squares of data `x` on a design `z`, over at least one row.
#[derive(Debug, Clone, PartialEq)]
pub struct Moments {
    pub count: u64,
    pub z: Mean,
    pub x: Mean,
    /// `(columns, columns)` in C order. `zz`, `zx` and `xx` are all sums of centred products.
    pub zz: Vec<f64>,
    /// `(columns, dims)`.
    pub zx: Vec<f64>,
    /// `(dims)`.
    pub xx: Vec<f64>,
}

/// `matrix += weight * left * rightᵀ`, in C order.
pub(super) fn add_outer(matrix: &mut [f64], weight: f64, left: &[f64], right: &[f64]) {
    for (row, left) in matrix.chunks_exact_mut(right.len().max(1)).zip(left) {
        row.iter_mut().zip(right).for_each(|(sum, right)| *sum += weight * (left * right));
    }
}

impl Moments {
    pub fn columns(&self) -> usize {
        self.z.origin.len()
    }

    pub fn dims(&self) -> usize {
        self.xx.len()
    }

    /// About how many values the moments of this shape hold.
    pub(super) fn size(columns: usize, dims: usize) -> usize {
        (columns + 3) * (columns + dims)
    }

    /// Fails unless there is memory for this many copies.
    pub fn require_room(&self, copies: usize) -> Result<()> {
        memory::require(copies * Self::size(self.columns(), self.dims()))
    }

    pub(super) fn zz(&self) -> MatRef<'_, f64> {
        MatRef::from_row_major_slice(&self.zz, self.columns(), self.columns())
    }

    pub(super) fn zx(&self) -> MatRef<'_, f64> {
        MatRef::from_row_major_slice(&self.zx, self.columns(), self.dims())
    }

    pub fn is_finite(&self) -> bool {
        // `fold` has no early exit, unlike `all`, so the compiler vectorises it.
        let all_finite = |sums: &Vec<f64>| sums.iter().fold(true, |all, sum| all & sum.is_finite());
        [&self.zz, &self.zx, &self.xx].into_iter().all(all_finite)
    }

    /// The first constant column that is not zero, and its value.
    pub fn intercept(&self) -> Option<(usize, f64)> {
        let mut columns = self.z.origin.iter().copied().enumerate();
        columns.find(|&(j, value)| value != 0.0 && self.zz()[(j, j)] == 0.0)
    }

    /// The moments of `x` alone.
    pub fn without_design(&self) -> Moments {
        let z = Mean { origin: Vec::new(), offset: Vec::new() };
        let (x, xx) = (self.x.clone(), self.xx.clone());
        Moments { count: self.count, z, x, zz: Vec::new(), zx: Vec::new(), xx }
    }

    /// Adds the moments of other rows, which have the same columns and dims, by the pairwise update
    /// of Chan, Golub and LeVeque.
    pub fn merge(&mut self, other: &Moments) {
        assert_eq!((self.columns(), self.dims()), (other.columns(), other.dims()));
        let share = other.count as f64 / (self.count + other.count) as f64;
        let weight = self.count as f64 * share;
        let (dz, dx) = (self.z.approach(&other.z, share), self.x.approach(&other.x, share));
        let pairs =
            [(&mut self.zz, &other.zz), (&mut self.zx, &other.zx), (&mut self.xx, &other.xx)];
        for (sums, more) in pairs {
            sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
        }
        add_outer(&mut self.zz, weight, &dz, &dz);
        add_outer(&mut self.zx, weight, &dz, &dx);
        self.xx.iter_mut().zip(&dx).for_each(|(sum, dx)| *sum += weight * dx * dx);
        self.count += other.count;
    }

    /// Replaces the `degree` columns `s, s², …` from `first` on by the powers of `shift + scale s`.
    ///
    /// Standardising needs the mean and SD of all rows, which no single batch knows. So each batch
    /// uses its own mean and SD, and its moments are converted before they are merged with another
    /// batch's.
    pub fn restandardise(&mut self, first: usize, degree: usize, shift: f64, scale: f64) {
        // Row i expands (shift + scale s)^i in the powers 0..=degree of s.
        let mut expansion = faer::Mat::<f64>::zeros(degree + 1, degree + 1);
        expansion[(0, 0)] = 1.0;
        for i in 1..=degree {
            for j in 0..=i {
                let raised = if j > 0 { scale * expansion[(i - 1, j - 1)] } else { 0.0 };
                expansion[(i, j)] = shift * expansion[(i - 1, j)] + raised;
            }
        }
        let convert = |matrix: MatMut<f64>| {
            let mut rows = matrix.subrows_mut(first, degree);
            let converted = expansion.submatrix(1, 1, degree, degree) * &rows;
            rows.copy_from(converted);
        };
        let (columns, dims) = (self.columns(), self.dims());
        convert(MatMut::from_row_major_slice_mut(&mut self.zx, columns, dims));
        convert(MatMut::from_row_major_slice_mut(&mut self.zz, columns, columns));
        convert(MatMut::from_column_major_slice_mut(&mut self.zz, columns, columns));
        convert(MatMut::from_row_major_slice_mut(&mut self.z.origin, columns, 1));
        convert(MatMut::from_row_major_slice_mut(&mut self.z.offset, columns, 1));
        (0..degree).for_each(|i| self.z.origin[first + i] += expansion[(i + 1, 0)]);
    }
}
