//! A task's working memory, in kernels that put channels in the vector lanes.

use super::sums::GradientSums;
use crate::array::{Output, View, pieces};
use crate::runtime::plan::{Block, CHUNK};
use crate::simd::Vector;

/// One value for each step of a chunk.
pub type Tile<V> = [V; CHUNK];

/// A tile with a gap after it. Without the gap, the same step of every tile would have the same
/// low bits in its address, and the processor would take a load for one that must wait on a store.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TileBuffer<V>(Tile<V>, V);

impl<V: Vector> TileBuffer<V> {
    #[inline(always)]
    pub fn zeros(count: usize) -> Vec<Self> {
        vec![TileBuffer([V::zero(); CHUNK], V::zero()); count]
    }

    /// `first` is a multiple of `R`, as in [`TileBuffer::set`].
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
    /// Reads the block's rows of a `(dim, count)` matrix, or zeros if there is none.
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

    /// The block's rows as a matrix of their own.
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
