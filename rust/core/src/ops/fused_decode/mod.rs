//! Decodes one token through a whole layer, projections included, in a single call.
//!
//! Reading the weights pushes everything else out of the cache. So with a separate call for each
//! stage, Python and torch would run from a cold cache, and take about as long as the products
//! themselves.

mod delta;
mod mamba;
mod mamba2;

pub use delta::DeltaNet;
pub use mamba::Mamba;
pub use mamba2::Mamba2;

use crate::array::{Output, View};
use crate::ops::linear::Linear;
use crate::ops::{conv, norm};
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;

/// A state to read, and the array to write the new state to, which may be the same memory.
#[derive(Clone, Copy)]
pub struct State<'a> {
    pub before: View<'a>,
    pub after: Output<'a>,
}

/// What every kind of layer has: the token's input and output, the states, the convolution and the
/// last projection.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    /// `(batch, d_model)`, as is `y`. Every projection has the dtype of `x`, and rounds its result
    /// to that dtype.
    pub x: View<'a>,
    pub y: Output<'a>,
    /// `(batch, channels, kept)`, as in [`conv::Step`].
    pub conv_state: State<'a>,
    pub state: State<'a>,
    /// `(channels, 1, width)`.
    pub conv_weight: View<'a>,
    pub conv_bias: Option<View<'a>>,
    pub silu: bool,
    pub out_proj: Linear<'a>,
}

/// The weights that only one kind of layer has.
pub trait Mixer {
    /// Whether the shapes and dtypes agree, which [`Mixer::step`] requires.
    fn suits(&self, token: &Token) -> bool;
    fn step(&self, workers: &Workers, token: &Token) -> Result<()>;
}

impl Token<'_> {
    fn batch(&self) -> usize {
        self.x.shape()[0]
    }

    /// Whether the convolution has these `channels`, the last projection takes `inner`, and one
    /// sequence's state has this shape.
    fn has_sizes(&self, channels: usize, inner: usize, state: [usize; 3]) -> bool {
        let ([batch, d_model, ..], width) = (self.x.shape(), self.conv_weight.shape()[2]);
        let (kept, [a, b, c]) = (self.conv_state.before.shape()[2], state);
        let shapes = [
            (self.x, [batch, d_model, 1, 1]),
            (self.y.view(), [batch, d_model, 1, 1]),
            (self.conv_state.before, [batch, channels, kept, 1]),
            (self.conv_state.after.view(), [batch, channels, kept, 1]),
            (self.state.before, [batch, a, b, c]),
            (self.state.after.view(), [batch, a, b, c]),
            (self.conv_weight, [channels, 1, width, 1]),
        ];
        shapes.iter().all(|(view, shape)| view.shape() == *shape)
            && self.conv_bias.is_none_or(|bias| is_vector(bias, channels))
            && [batch, d_model, width, a, b, c].iter().all(|&size| size > 0)
            && self.out_proj.maps(inner, d_model, self.x.dtype())
            && kept + 1 >= width
    }

    /// Whether `layer` takes the input, and has this many outputs.
    fn feeds(&self, layer: &Linear, outputs: usize) -> bool {
        outputs > 0 && layer.maps(self.x.shape()[1], outputs, self.x.dtype())
    }

    /// Matrices of these widths, with a row for each sequence, in the dtype of the input.
    fn temporaries<'s, const N: usize>(
        &self,
        storage: &'s mut Vec<u8>,
        widths: [usize; N],
    ) -> [Output<'s>; N] {
        let all = Output::zeros(storage, self.x.dtype(), self.batch(), widths.iter().sum());
        side_by_side(all, widths)
    }

    fn convolve(&self, workers: &Workers, x: View, y: Output) -> Result<()> {
        let step = conv::Step {
            x: x.with_axis(1),
            state: self.conv_state.after,
            before: Some(self.conv_state.before),
            weight: self.conv_weight.at(1, 0),
            bias: self.conv_bias,
            silu: self.silu,
            cache_seqlens: None,
            conv_state_indices: None,
        };
        conv::step(workers, &step, &y.with_axis(1))
    }

    /// Applies the gated norm and then the last projection.
    fn finish(&self, workers: &Workers, norm: &norm::Norm) -> Result<()> {
        let ([batch, groups, size, _], mut storage) = (norm.x.shape(), Vec::new());
        let [normed, scales] = self.temporaries(&mut storage, [groups * size, groups]);
        assert_eq!(batch, self.batch());
        norm::forward(workers, norm, normed.split(1, groups), scales)?;
        self.out_proj.apply(workers, normed.view(), self.y)
    }
}

/// The first columns of a matrix, in parts of these widths.
fn side_by_side<const N: usize>(matrix: Output, widths: [usize; N]) -> [Output; N] {
    let mut end = 0;
    widths.map(|width| {
        end += width;
        matrix.part(1, end - width..end)
    })
}

fn is_vector(view: View, size: usize) -> bool {
    view.shape() == [size, 1, 1, 1]
}

/// `value(sequence, head)` for each of the two, in C order. There are too few to vectorise.
fn per_head(batch: usize, heads: usize, value: impl Fn(usize, usize) -> f64) -> Vec<f64> {
    (0..batch * heads).map(|index| value(index / heads, index % heads)).collect()
}

fn softplus(x: f64) -> f64 {
    // Unlike `max`, the second term keeps a NaN.
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
