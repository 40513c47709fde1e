//! A Gated DeltaNet layer.

use super::{Mixer, Token, is_vector, per_head, side_by_side, softplus};
use crate::array::View;
use crate::ops::delta;
use crate::ops::linear::Linear;
use crate::ops::norm::Norm;
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;

/// Its state is `(batch, heads, key_dim, value_dim)`, and is updated in place.
#[derive(Clone, Copy)]
pub struct DeltaNet<'a> {
    /// Side by side, these produce the convolution's input (q, k and v), the gate, and for each
    /// head the inputs of beta and of the decay.
    pub in_projs: &'a [Linear<'a>],
    /// `(heads)`, as is `dt_bias`.
    pub a_log: View<'a>,
    pub dt_bias: View<'a>,
    pub key_heads: usize,
    /// The upper limit of beta.
    pub max_beta: f64,
    /// `(value_dim)`.
    pub norm_weight: View<'a>,
    pub eps: f64,
}

impl DeltaNet<'_> {
    fn widths(&self) -> impl Iterator<Item = usize> {
        self.in_projs.iter().map(|layer| layer.weight.shape()[0])
    }
}

impl Mixer for DeltaNet<'_> {
    fn suits(&self, token: &Token) -> bool {
        let [_, heads, key_dim, value_dim] = token.state.before.shape();
        let dim = heads * value_dim;
        let channels = 2 * self.key_heads.min(heads) * key_dim + dim;
        token.has_sizes(channels, dim, [heads, key_dim, value_dim])
            && self.in_projs.iter().zip(self.widths()).all(|(each, width)| token.feeds(each, width))
            && self.widths().sum::<usize>() == channels + dim + 2 * heads
            && heads.is_multiple_of(self.key_heads)
            && [self.a_log, self.dt_bias].into_iter().all(|each| is_vector(each, heads))
            && is_vector(self.norm_weight, value_dim)
    }

    fn step(&self, workers: &Workers, token: &Token) -> Result<()> {
        assert!(self.suits(token));
        let [batch, heads, key_dim, value_dim] = token.state.before.shape();
        let (keys, dim, mut storage) = (self.key_heads * key_dim, heads * value_dim, Vec::new());
        let channels = 2 * keys + dim;
        let [projected, u, mixed] =
            token.temporaries(&mut storage, [self.widths().sum(), channels, dim]);
        let [before, z, b, a] =
            side_by_side(projected, [channels, dim, heads, heads]).map(|each| each.view());
        let [q, k, v] = side_by_side(u, [keys, keys, dim]).map(|each| each.view());

        let mut first = 0;
        for (layer, width) in self.in_projs.iter().zip(self.widths()) {
            layer.apply(workers, token.x, projected.part(1, first..first + width))?;
            first += width;
        }
        token.convolve(workers, before, u)?;
        let beta = per_head(batch, heads, |i, h| self.max_beta / (1.0 + (-b.get(i, h)).exp()));
        let g = per_head(batch, heads, |i, h| {
            -self.a_log.get(h, 0).exp() * softplus(a.get(i, h) + self.dt_bias.get(h, 0))
        });
        let step = delta::Step {
            q: q.split(1, self.key_heads),
            k: k.split(1, self.key_heads),
            v: v.split(1, heads),
            state: token.state.after,
            g: Some(View::new(&g, &[batch, heads])),
            beta: Some(View::new(&beta, &[batch, heads])),
            scale: (key_dim as f64).sqrt().recip(),
            normalize_qk: true,
        };
        delta::step(workers, &step, &mixed.split(1, heads))?;
        let norm = Norm {
            x: mixed.view().split(1, heads),
            z: Some(z.split(1, heads)),
            weight: self.norm_weight.with_axis(0).repeated(0, heads),
            eps: self.eps,
            norm_before_gate: true,
        };
        token.finish(workers, &norm)
    }
}
