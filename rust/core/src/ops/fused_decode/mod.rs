//! Decodes one token through a whole Mamba-1 layer, projections included, in a single call.
//!
//! Reading the weights pushes everything else out of the cache. So with a separate call for each
//! stage, Python and torch would run from a cold cache, and take about as long as the products
//! themselves.

use crate::array::{Output, View};
use crate::ops::linear::Linear;
use crate::ops::{conv, scan};
use crate::runtime::error::Result;
use crate::runtime::pool::Workers;

/// A state to read, and the array to write the new state to, which may be the same memory.
#[derive(Clone, Copy)]
pub struct State<'a> {
    pub before: View<'a>,
    pub after: Output<'a>,
}

/// A layer's weights and states, with the token's input and output.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    /// `(batch, d_model)`, as is `y`. Every projection has the dtype of `x`, and rounds its result
    /// to that dtype.
    pub x: View<'a>,
    pub y: Output<'a>,
    /// `(batch, dim, kept)`, as in [`conv::Step`].
    pub conv_state: State<'a>,
    /// `(batch, dim, n)`.
    pub ssm_state: State<'a>,

    /// Produces the convolution's input, followed by the gate.
    pub in_proj: Linear<'a>,
    /// Produces the low-rank delta, B and C.
    pub x_proj: Linear<'a>,
    /// The scan's step adds this projection's bias, so that the sum is not rounded to the dtype of
    /// `x`.
    pub dt_proj: Linear<'a>,
    pub out_proj: Linear<'a>,
    /// `(dim, 1, width)`.
    pub conv_weight: View<'a>,
    pub conv_bias: Option<View<'a>>,
    /// `(dim, n)`.
    pub a: View<'a>,
    pub d: View<'a>,

    /// As in [`scan::Step`] and [`conv::Step`].
    pub a_is_log: bool,
    pub scale_input: bool,
    pub silu: bool,
}

impl Layer<'_> {
    /// Whether the shapes and dtypes agree, which [`step`] requires.
    pub fn is_consistent(&self) -> bool {
        let ([batch, d_model, ..], [dim, n, ..]) = (self.x.shape(), self.a.shape());
        let (rank, width) = (self.dt_proj.weight.shape()[1], self.conv_weight.shape()[2]);
        let kept = self.conv_state.before.shape()[2];
        let shapes = [
            (self.x, [batch, d_model, 1]),
            (self.y.view(), [batch, d_model, 1]),
            (self.conv_state.before, [batch, dim, kept]),
            (self.conv_state.after.view(), [batch, dim, kept]),
            (self.ssm_state.before, [batch, dim, n]),
            (self.ssm_state.after.view(), [batch, dim, n]),
            (self.conv_weight, [dim, 1, width]),
            (self.conv_bias.unwrap_or(self.d), [dim, 1, 1]),
            (self.a, [dim, n, 1]),
            (self.d, [dim, 1, 1]),
        ];
        let projections = [
            (self.in_proj, 2 * dim, d_model),
            (self.x_proj, rank + 2 * n, dim),
            (self.dt_proj, dim, rank),
            (self.out_proj, d_model, dim),
        ];
        shapes.iter().all(|(view, [a, b, c])| view.shape() == [*a, *b, *c, 1])
            && projections.iter().all(|(each, to, from)| each.maps(*from, *to, self.x.dtype()))
            && [batch, d_model, dim, n, rank, width].iter().all(|&size| size > 0)
            && kept + 1 >= width
    }
}

pub fn step(workers: &Workers, layer: &Layer) -> Result<()> {
    assert!(layer.is_consistent());
    let (batch, [dim, n, ..]) = (layer.x.shape()[0], layer.a.shape());
    let rank = layer.dt_proj.weight.shape()[1];
    let widths = [2 * dim, dim, rank + 2 * n, dim, dim];
    let (mut storage, mut next) = (Vec::new(), 0);
    let all = Output::zeros(&mut storage, layer.x.dtype(), batch, widths.iter().sum());
    let [xz, u, x_dbl, delta, scanned] = widths.map(|width| {
        next += width;
        all.part(1, next - width..next)
    });

    layer.in_proj.apply(workers, layer.x, xz)?;
    let convolution = conv::Step {
        x: xz.view().part(1, 0..dim).with_axis(1),
        state: layer.conv_state.after,
        before: Some(layer.conv_state.before),
        weight: layer.conv_weight.at(1, 0),
        bias: layer.conv_bias,
        silu: layer.silu,
        cache_seqlens: None,
        conv_state_indices: None,
    };
    conv::step(workers, &convolution, &u.with_axis(1))?;
    layer.x_proj.apply(workers, u.view(), x_dbl)?;
    Linear { bias: None, ..layer.dt_proj }.apply(workers, x_dbl.view().part(1, 0..rank), delta)?;
    let scan = scan::Step {
        state: layer.ssm_state.after.with_axis(1),
        before: Some(layer.ssm_state.before.with_axis(1)),
        x: u.view().with_axis(1),
        dt: delta.view().with_axis(1),
        z: Some(xz.view().part(1, dim..2 * dim).with_axis(1)),
        a: layer.a.with_axis(0),
        a_is_log: layer.a_is_log,
        b: x_dbl.view().part(1, rank..rank + n).with_axis(1),
        c: x_dbl.view().part(1, rank + n..rank + 2 * n).with_axis(1),
        d: Some(layer.d.with_axis(0)),
        dt_bias: layer.dt_proj.bias.map(|bias| bias.with_axis(0)),
        dt_softplus: true,
        scale_input: layer.scale_input,
        state_batch_indices: None,
    };
    scan::step(workers, &scan, &scanned.with_axis(1))?;
    layer.out_proj.apply(workers, scanned.view(), layer.y)
}
