//! The norm's backward pass. It recomputes the gate and the scale, so the forward pass saves
//! nothing.

use super::{Norm, inner_product};
use crate::array::{Output, View};
use crate::ops::common::GradientSums;
use crate::runtime::error::Result;
use crate::runtime::pages::map_pages;
use crate::runtime::pool::Workers;
use crate::simd::{Real, Vector, VectorKernel, math};

/// The arrays of a backward pass, besides the operator's inputs.
#[derive(Clone, Copy)]
pub struct Backward<'a> {
    pub grad_y: View<'a>,
    pub grad_scale: Option<View<'a>>,
    pub grad: Gradients<'a>,
}

/// The gradients to write. Each has the name and the shape of an input in [`Norm`].
#[derive(Clone, Copy)]
pub struct Gradients<'a> {
    pub x: Output<'a>,
    pub z: Option<Output<'a>>,
    pub weight: Output<'a>,
}

pub fn backward(workers: &Workers, norm: &Norm, arrays: &Backward) -> Result<()> {
    map_pages(workers, arrays.grad.z.into_iter().chain([arrays.grad.x]))?;
    let mut grad_weight = GradientSums::<f64>::zeros(norm.x.shape()[1], norm.size());
    workers.reduce(
        norm.tasks(),
        norm.work().saturating_mul(2),
        |index, _| {
            let task = Task { norm, arrays, index };
            Ok(workers.isa.run_for(norm.x.dtype(), task))
        },
        |index, part| grad_weight.add(norm.task(index).0, &part),
    )?;
    grad_weight.write(&arrays.grad.weight);
    Ok(())
}

struct Task<'a> {
    norm: &'a Norm<'a>,
    arrays: &'a Backward<'a>,
    index: usize,
}

impl VectorKernel for Task<'_> {
    type Output<T: Real> = GradientSums<f64>;

    /// Returns the task's share of the weight's gradient.
    #[inline(always)]
    fn run<V: Vector>(&self) -> GradientSums<f64> {
        let (Task { norm, arrays, .. }, (group, rows)) = (self, self.norm.task(self.index));
        let zeros = norm.zeros::<V>();
        // `slope` is the derivative of `x silu(z)` with respect to z, and `normed` is the norm's
        // input.
        let [mut x, mut gate, mut slope, mut normed, mut grad, mut weight, mut grad_weight] =
            std::array::from_fn(|_| zeros.clone());
        norm.weight.load_row(group, &mut weight);
        let gates_first = norm.z.is_some() && !norm.norm_before_gate;
        let gates_last = norm.z.is_some() && norm.norm_before_gate;
        for row in rows {
            grad[norm.size() / V::LANES..].fill(V::zero());
            norm.x.at(0, row).load_row(group, &mut x);
            arrays.grad_y.at(0, row).load_row(group, &mut grad);
            if let Some(z) = norm.z {
                z.at(0, row).load_row(group, &mut gate);
                for i in 0..x.len() {
                    let (value, derivative) = math::silu(gate[i]);
                    (gate[i], slope[i]) = (value, derivative * x[i]);
                    normed[i] = x[i] * value;
                }
            }
            let normed = if gates_first { &normed } else { &x };
            let scale = norm.scale(normed);
            for i in 0..x.len() {
                if gates_last {
                    slope[i] = slope[i] * V::constant(scale) * weight[i] * grad[i];
                    grad[i] = grad[i] * gate[i];
                }
                grad_weight[i] = (normed[i] * V::constant(scale)).mul_add(grad[i], grad_weight[i]);
                grad[i] = grad[i] * weight[i];
            }
            let given = arrays.grad_scale.map_or(0.0, |grad| grad.get(row, group));
            let grad_scale = inner_product(&grad, normed) + given;
            let shrink = V::constant(-grad_scale * scale * scale / norm.size() as f64);
            for i in 0..x.len() {
                grad[i] = normed[i].mul_add(shrink, grad[i]) * V::constant(scale);
                if gates_first {
                    (slope[i], grad[i]) = (slope[i] * grad[i], gate[i] * grad[i]);
                }
            }
            arrays.grad.x.at(0, row).store_row(group, &grad);
            if let Some(grad_z) = arrays.grad.z {
                grad_z.at(0, row).store_row(group, &slope);
            }
        }
        let mut sums = GradientSums::zeros(1, norm.size());
        sums.output().store_row(0, &grad_weight);
        sums
    }
}
