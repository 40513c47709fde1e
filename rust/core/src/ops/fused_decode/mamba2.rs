//! A second-generation layer with a gated norm.

use super::{Mixer, Token, is_vector, per_head, side_by_side, softplus};
use crate::array::View;
use crate::ops::linear::Linear;
use crate::ops::norm::Norm;
use crate::ops::{scan, ssd};
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;

/// Its state is `(batch, heads, head_dim, n)`, and is updated in place.
#[derive(Clone, Copy)]
pub struct Mamba2<'a> {
    /// Produces the gate, the convolution's input (x, B and C), and dt.
    pub in_proj: Linear<'a>,
    /// `(heads)`, as is `dt_bias`.
    pub a_log: View<'a>,
    pub dt_bias: View<'a>,
    /// `(heads)` or `(heads · head_dim)`.
    pub d: View<'a>,
    pub dt_limit: (f64, f64),
    /// The groups of B and C.
    pub groups: usize,
    /// `(heads · head_dim)`.
    pub norm_weight: View<'a>,
    pub norm_size: usize,
    pub eps: f64,
    pub norm_before_gate: bool,
}

impl Mixer for Mamba2<'_> {
    fn suits(&self, token: &Token) -> bool {
        let [_, heads, head_dim, n] = token.state.before.shape();
        let dim = heads * head_dim;
        let channels = dim + 2 * self.groups.min(heads) * n;
        token.has_sizes(channels, dim, [heads, head_dim, n])
            && token.feeds(&self.in_proj, dim + channels + heads)
            && heads.is_multiple_of(self.groups)
            && dim.is_multiple_of(self.norm_size)
            && [self.a_log, self.dt_bias].into_iter().all(|each| is_vector(each, heads))
            && (is_vector(self.d, heads) || is_vector(self.d, dim))
            && is_vector(self.norm_weight, dim)
            && self.dt_limit.0 <= self.dt_limit.1
    }

    fn step(&self, workers: &Workers, token: &Token) -> Result<()> {
        assert!(self.suits(token));
        let ([batch, heads, head_dim, n], mut storage) = (token.state.before.shape(), Vec::new());
        let (dim, shared) = (heads * head_dim, self.groups * n);
        let channels = dim + 2 * shared;
        let [projected, u, scanned] =
            token.temporaries(&mut storage, [dim + channels + heads, channels, dim]);
        let [z, before, dt] =
            side_by_side(projected, [dim, channels, heads]).map(|each| each.view());
        let [x, b, c] = side_by_side(u, [dim, shared, shared]).map(|each| each.view());

        self.in_proj.apply(workers, token.x, projected)?;
        token.convolve(workers, before, u)?;
        let (low, high) = self.dt_limit;
        let a = per_head(1, heads, |_, h| -self.a_log.get(h, 0).exp());
        let dt = per_head(batch, heads, |i, h| {
            softplus(dt.get(i, h) + self.dt_bias.get(h, 0)).clamp(low, high)
        });
        let d = self.d.split(0, heads);
        let step = scan::Step {
            state: token.state.after,
            before: None,
            x: x.split(1, heads),
            dt: View::new(&dt, &[batch, heads]),
            z: None,
            a: View::new(&a, &[heads]),
            a_is_log: false,
            b: b.split(1, self.groups),
            c: c.split(1, self.groups),
            d: Some(if d.shape()[1] == 1 { d.repeated(1, head_dim) } else { d }),
            dt_bias: None,
            dt_softplus: false,
            scale_input: true,
            state_batch_indices: None,
        };
        ssd::step(workers, &step, &scanned.split(1, heads))?;
        let groups = dim / self.norm_size;
        let norm = Norm {
            x: scanned.view().split(1, groups),
            z: Some(z.split(1, groups)),
            weight: self.norm_weight.split(0, groups),
            eps: self.eps,
            norm_before_gate: self.norm_before_gate,
        };
        token.finish(workers, &norm)
    }
}
