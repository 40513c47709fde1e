//! A first-generation layer.

use super::{Mixer, Token, is_vector, side_by_side};
use crate::array::View;
use crate::ops::linear::Linear;
use crate::ops::scan;
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;

/// Its state is `(batch, dim, n)`.
#[derive(Clone, Copy)]
pub struct Mamba<'a> {
    /// Produces the convolution's input, followed by the gate.
    pub in_proj: Linear<'a>,
    /// Produces the low-rank delta, B and C.
    pub x_proj: Linear<'a>,
    /// The scan's step adds this projection's bias, so that the sum is not rounded to the dtype of
    /// the input.
    pub dt_proj: Linear<'a>,
    /// `(dim, n)`.
    pub a: View<'a>,
    pub d: View<'a>,
    /// As in [`scan::Step`].
    pub a_is_log: bool,
    pub scale_input: bool,
}

impl Mixer for Mamba<'_> {
    fn suits(&self, token: &Token) -> bool {
        let ([dim, n, ..], rank) = (self.a.shape(), self.dt_proj.weight.shape()[1]);
        token.has_sizes(dim, dim, [dim, n, 1])
            && token.feeds(&self.in_proj, 2 * dim)
            && self.x_proj.maps(dim, rank + 2 * n, token.x.dtype())
            && self.dt_proj.maps(rank, dim, token.x.dtype())
            && self.a.shape() == [dim, n, 1, 1]
            && is_vector(self.d, dim)
            && rank > 0
    }

    fn step(&self, workers: &Workers, token: &Token) -> Result<()> {
        assert!(self.suits(token));
        let ([dim, n, ..], rank) = (self.a.shape(), self.dt_proj.weight.shape()[1]);
        let mut storage = Vec::new();
        let [xz, u, x_dbl, delta, scanned] =
            token.temporaries(&mut storage, [2 * dim, dim, rank + 2 * n, dim, dim]);
        let ([x, z], [low_rank, b, c]) =
            (side_by_side(xz, [dim; 2]), side_by_side(x_dbl, [rank, n, n]));

        self.in_proj.apply(workers, token.x, xz)?;
        token.convolve(workers, x.view(), u)?;
        self.x_proj.apply(workers, u.view(), x_dbl)?;
        Linear { bias: None, ..self.dt_proj }.apply(workers, low_rank.view(), delta)?;
        let scan = scan::Step {
            state: token.state.after.with_axis(1),
            before: Some(token.state.before.with_axis(1)),
            x: u.view().with_axis(1),
            dt: delta.view().with_axis(1),
            z: Some(z.view().with_axis(1)),
            a: self.a.with_axis(0),
            a_is_log: self.a_is_log,
            b: b.view().with_axis(1),
            c: c.view().with_axis(1),
            d: Some(self.d.with_axis(0)),
            dt_bias: self.dt_proj.bias.map(|bias| bias.with_axis(0)),
            dt_softplus: true,
            scale_input: self.scale_input,
            state_batch_indices: None,
        };
        scan::step(workers, &scan, &scanned.with_axis(1))?;
        token.out_proj.apply(workers, scanned.view(), token.y)
    }
}
