//! The norm's forward pass.

use super::{Norm, UNROLL};
use crate::array::Output;
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::pool::Workers;
use crate::simd::{Real, Vector, VectorKernel, math};

/// `y` has the shape of x. `scale` is `(rows, groups)`, and gets one over each root mean square.
pub fn forward(workers: &Workers, norm: &Norm, y: Output, scale: Output) -> Result<()> {
    map_pages(workers, [y])?;
    workers.for_each(norm.tasks(), norm.work(), |index, _| {
        let task = Task { norm, y, scale, index };
        workers.isa.run_for(norm.x.dtype(), task);
        Ok(())
    })
}

struct Task<'a> {
    norm: &'a Norm<'a>,
    y: Output<'a>,
    scale: Output<'a>,
    index: usize,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = ();

    #[inline(always)]
    fn run<V: Vector>(&self) {
        let (norm, (group, rows)) = (self.norm, self.norm.task(self.index));
        let (mut x, mut z, mut weight) = (norm.zeros::<V>(), norm.zeros(), norm.zeros());
        norm.weight.load_row(group, &mut weight);
        for row in rows {
            // A NaN in the previous row would have spread to the padding at the end of the buffer.
            x[norm.size() / V::LANES..].fill(V::zero());
            norm.x.at(0, row).load_row(group, &mut x);
            if let Some(from) = norm.z {
                from.at(0, row).load_row(group, &mut z);
                if !norm.norm_before_gate {
                    gate(&mut x, &z);
                }
            }
            let scale = norm.scale(&x);
            for (x, &weight) in x.iter_mut().zip(&weight) {
                *x = *x * V::constant(scale) * weight;
            }
            if norm.z.is_some() && norm.norm_before_gate {
                gate(&mut x, &z);
            }
            self.y.at(0, row).store_row(group, &x);
            self.scale.at(0, row).set_row(group, &[scale]);
        }
    }
}

#[inline(always)]
fn gate<V: Vector>(x: &mut [V], z: &[V]) {
    for (x, z) in x.as_chunks_mut::<UNROLL>().0.iter_mut().zip(z.as_chunks().0) {
        math::gate_all(x, z);
    }
}
