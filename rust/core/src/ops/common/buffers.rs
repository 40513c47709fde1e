//! A task's working memory, in kernels that put channels in the vector lanes.

use super::sums::GradientSums;
use crate::array::{Output, View, pieces};
use crate::runtime::plan::{Block, CHUNK};
use crate::simd::Vector;

/// One value for each step of a chunk.
pub type Tile<V> = [V; CHUNK];

/// A tile followed by one vector of padding. Without the padding, the same step of every tile would
/// have the same low address bits, and the processor would make loads wait on unrelated stores (4K
/// aliasing).
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TileBuffer<V>(Tile<V>, V);

impl<V: Vector> TileBuffer<V> {
    #[inline(always)]
    pub fn zeros(count: usize) -> Vec<Self> {
        vec![TileBuffer([V::zero(); CHUNK], V::zero()); count]
    }

    /// The `R` steps from `first` on. `first` must be a multiple of `R`, here and in
    /// [`TileBuffer::set`].
    #[inline(always)]
    pub fn get<const R: usize>(&self, first: usize) -> [V; R] {
        self.0.as_chunks().0[first / R]
    }

    #[inline(always)]
    pub fn set<const R: usize>(&mut self, first: usize, values: [V; R]) {
        self.0.as_chunks_mut().0[first / R] = values;
    }
}

impl<V> std::ops::Deref for TileBuffer<V> {
    type Target = Tile<V>;
    #[inline(always)]
    fn deref(&self) -> &Tile<V> {
        &self.0
    }
}

impl<V> std::ops::DerefMut for TileBuffer<V> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Tile<V> {
        &mut self.0
    }
}

/// `count` vectors for each tile of a block: parameters, states or their gradients.
#[derive(Clone)]
pub struct PerTile<V> {
    vectors: Vec<V>,
    count: usize,
}

impl<V: Vector> PerTile<V> {
    /// Reads the block's rows of a `(dim, count)` matrix, or makes zeros if `matrix` is `None`.
    #[inline(always)]
    pub fn load(matrix: Option<View>, block: &Block, count: usize) -> Self {
        let tiles = block.channels.len().div_ceil(V::LANES);
        let mut all = PerTile { vectors: vec![V::zero(); tiles * count], count };
        if matrix.is_some() {
            all.reload(matrix, block);
        }
        all
    }

    #[inline(always)]
    pub fn reload(&mut self, matrix: Option<View>, block: &Block) {
        let Some(matrix) = matrix else { return self.vectors.fill(V::zero()) };
        for (tile, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
            matrix.transposed().load_all(&channels, &mut self[tile]);
        }
    }

    /// Writes the block's rows of a `(dim, count)` matrix.
    #[inline(always)]
    pub fn store(&self, matrix: Output, block: &Block) {
        for (tile, channels) in pieces(block.channels.clone(), V::LANES).enumerate() {
            matrix.transposed().store(0, &channels, &self[tile]);
        }
    }

    /// Copies the vectors to a `(channels of the block, count)` matrix.
    #[inline(always)]
    pub fn sums(&self, block: &Block) -> GradientSums<V::Scalar> {
        let mut sums = GradientSums::zeros(block.channels.len(), self.count);
        let whole = Block { sequences: 0..1, channels: 0..block.channels.len() };
        self.store(sums.output(), &whole);
        sums
    }

    #[inline(always)]
    pub fn scale(&mut self, factor: f64) {
        for vector in &mut self.vectors {
            *vector = *vector * V::constant(factor);
        }
    }
}

impl<V> std::ops::Index<usize> for PerTile<V> {
    type Output = [V];
    #[inline(always)]
    fn index(&self, tile: usize) -> &[V] {
        &self.vectors[tile * self.count..][..self.count]
    }
}

impl<V> std::ops::IndexMut<usize> for PerTile<V> {
    #[inline(always)]
    fn index_mut(&mut self, tile: usize) -> &mut [V] {
        &mut self.vectors[tile * self.count..][..self.count]
    }
}
