//! Copies between all layouts. Each array fills an allocation of its own exactly, so that a memory
//! checker sees any access out of bounds. docs/development.md has the command.

use super::*;
use crate::simd::{Isa, Vector, VectorKernel};

const DTYPES: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];
const FILL: u8 = 0x55;

/// A matrix in exactly as many bytes as it reaches, at an odd address.
struct Matrix {
    bytes: Box<[u8]>,
    dtype: DType,
    shape: [usize; 2],
    /// In elements.
    strides: [isize; 2],
}

impl Matrix {
    fn new(dtype: DType, shape: [usize; 2], strides: [isize; 2]) -> Self {
        let reach = extent(0, &shape, &strides.map(isize::unsigned_abs), dtype.size()).unwrap();
        Matrix { bytes: vec![FILL; 1 + reach].into(), dtype, shape, strides }
    }

    /// A matrix that holds `value(i, j)`. Along a broadcast axis, the index counts as 0.
    fn numbered(dtype: DType, shape: [usize; 2], strides: [isize; 2]) -> Self {
        let mut matrix = Self::new(dtype, shape, strides);
        let view = matrix.view();
        for (i, j) in cells(shape).rev() {
            // SAFETY: the element lies within the bytes.
            unsafe { dtype.write(view.address(i, j), value(i, j)) };
        }
        matrix
    }

    fn view(&mut self) -> View<'_> {
        let strides = self.strides.map(|stride| stride * self.dtype.size() as isize);
        let back = |axis: usize| (self.shape[axis] - 1) * strides[axis].min(0).unsigned_abs();
        let first = self.bytes.as_mut_ptr().wrapping_add(1 + back(0) + back(1));
        // SAFETY: `new` allocated what these strides reach from there.
        unsafe { View::from_raw(first, self.dtype, &self.shape, &strides) }
    }

    fn output(&mut self) -> Output<'_> {
        assert!(!self.strides.contains(&0));
        // SAFETY: the matrix is borrowed exclusively, and only broadcast layouts overlap.
        unsafe { Output::from_view(self.view()) }
    }
}

/// A small integer, which every dtype holds exactly.
fn value(i: usize, j: usize) -> f64 {
    ((i * 37 + j) % 251) as f64
}

fn cells([rows, columns]: [usize; 2]) -> impl DoubleEndedIterator<Item = (usize, usize)> {
    (0..rows).flat_map(move |i| (0..columns).map(move |j| (i, j)))
}

fn layouts(shape: [usize; 2]) -> [[isize; 2]; 7] {
    let [r, c] = shape.map(|size| size as isize);
    [[c, 1], [1, r], [2 * c + 1, 2], [1, r + 3], [-c, -1], [0, 1], [1, 0]]
}

#[derive(Clone, Copy, Debug)]
enum Way {
    Tiles,
    AllRows,
    InPlace,
    Rows,
    CopyRow,
}

struct Copying<'a>(View<'a>, Output<'a>, Way);

impl VectorKernel for Copying<'_> {
    type Output<T: Real> = ();

    #[inline(always)]
    fn run<V: Vector>(&self) {
        let (Copying(from, to, way), [rows, columns, ..]) = (self, self.0.shape);
        let (one_sequence, into) = (as_sequence(*from), Output(as_sequence(to.0)));
        let mut tile = vec![V::zero(); rows];
        for some in pieces(0..columns, V::LANES) {
            match way {
                Way::Tiles => {
                    from.load(0, &some, &mut tile);
                    to.store(0, &some, &tile);
                }
                Way::AllRows => {
                    from.load_all(&some, &mut tile);
                    to.store_all(&some, &tile);
                }
                Way::InPlace => {
                    match from.in_place::<V>(&(0..rows), &some, 1) {
                        Some(from) => (0..rows).for_each(|i| [tile[i]] = from.read(i, 0)),
                        None => from.load(0, &some, &mut tile),
                    }
                    match to.in_place(&(0..rows), &some, 1) {
                        Some(to) => (0..rows).for_each(|i| to.write(i, 0, [tile[i]])),
                        None => to.store(0, &some, &tile),
                    }
                }
                Way::Rows => {
                    let [read, written] = [one_sequence, into.0].map(|view| {
                        (some.start / V::LANES < view.whole_vectors::<V>()).then_some(view.dtype)
                    });
                    for row in 0..rows {
                        let vectors =
                            one_sequence.rows::<1>(&[row], row).read::<V>(some.start, read);
                        into.rows::<1>(&[row], row).write(some.start, written, vectors);
                    }
                }
                Way::CopyRow => (0..rows).for_each(|row| into.copy_row(row, &one_sequence)),
            }
        }
    }
}

fn as_sequence(matrix: View) -> View {
    let ([rows, columns, ..], [down, across, ..]) = (matrix.shape, matrix.strides);
    View { shape: [1, rows, columns, 1], strides: [0, down, across, 0], ..matrix }
}

#[test]
fn every_layout_and_dtype_is_copied_and_nothing_else_is_touched() {
    for shape in [[1, 1], [4, 32], [4, 19], [3, 16], [12, 13], [16, 16], [19, 35], [31, 47]] {
        for (i, from) in layouts(shape).into_iter().enumerate() {
            for (j, &to) in layouts(shape)[..5].iter().enumerate() {
                for (k, &dtype) in DTYPES.iter().enumerate() {
                    check_copies(shape, (dtype, from), (DTYPES[(i + j + k) % 4], to));
                }
            }
        }
    }
}

fn check_copies(shape: [usize; 2], from: (DType, [isize; 2]), to: (DType, [isize; 2])) {
    let mut source = Matrix::numbered(from.0, shape, from.1);
    let mut want = Matrix::new(to.0, shape, to.1);
    for (i, j) in cells(shape) {
        let [row, column] =
            [(i, from.1[0]), (j, from.1[1])].map(|(at, by)| at * (by != 0) as usize);
        // SAFETY: the element lies within the bytes.
        unsafe { to.0.write(want.view().address(i, j), value(row, column)) };
    }
    for isa in Isa::available() {
        for way in [Way::Tiles, Way::AllRows, Way::InPlace, Way::Rows, Way::CopyRow] {
            let [mut narrow, mut wide] = [(); 2].map(|()| Matrix::new(to.0, shape, to.1));
            isa.run_as::<f32, _>(Copying(source.view(), narrow.output(), way));
            isa.run_as::<f64, _>(Copying(source.view(), wide.output(), way));
            let same = narrow.bytes == want.bytes && wide.bytes == want.bytes;
            assert!(same, "{} {way:?} {shape:?} from {from:?} to {to:?}", isa.name());
        }
    }
}

#[test]
fn an_index_past_the_shape_panics() {
    let values = [0f32; 6];
    let view = View::new(&values, &[2, 3]);
    let empty = View::new::<f32>(&[], &[2, 3, 0]);
    let reads: [&(dyn Fn() -> f64 + std::panic::RefUnwindSafe); 4] =
        [&|| view.get(2, 0), &|| view.get(0, 3), &|| view.at(1, 3).get(0, 0), &|| empty.get(0, 0)];
    assert!(reads.iter().all(|read| std::panic::catch_unwind(read).is_err()));
}

#[test]
fn the_extent_ends_with_the_last_element() {
    assert_eq!(extent(5, &[2, 3], &[10, 2], 4), Some((5 + 10 + 4 + 1) * 4));
    assert_eq!(extent(5, &[], &[], 2), Some(12));
    assert_eq!(extent(0, &[1, 7], &[usize::MAX, 0], 8), Some(8));
    assert_eq!(extent(usize::MAX, &[3, 0], &[usize::MAX, 1], 4), Some(0));
    assert_eq!(extent(0, &[3], &[1 << 63], 1), None);
    assert_eq!(extent(1 << 62, &[1], &[1], 4), None);
}
