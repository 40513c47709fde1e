//! The backward pass of one panel of one chunk: recomputes the states forward in time, and then
//! propagates their gradients back.

use std::f64::consts::LN_2;
use std::ops::Range;

use super::forward::FLUSH_EVERY;
use super::inputs::{Inputs, SOFTPLUS_COST};
use super::panel_io::{PanelReader, PanelWriter, UNROLLED_STEPS};
use super::{Backward, Scan};
use crate::array::{Output, Schedule, Share, TileStream, pieces};
use crate::ops::common::{PerTile, TileBuffer};
use crate::runtime::plan::{Block, CHUNK, PANEL_TILES};
use crate::simd::{Vector, math, outlined};

/// A block's gradients as they build up. A field named after a value holds that value's gradient.
pub struct BackwardPass<'a, V> {
    scan: &'a Scan<'a>,
    arrays: &'a Backward<'a>,
    tiles: usize,
    pub state: PerTile<V>,
    pub a: PerTile<V>,
    pub d: PerTile<V>,
    pub bias: PerTile<V>,
    /// The gradients of B and C, by state and step of the chunk, summed over the tiles but not yet
    /// over the lanes. A block of one tile has no sum to carry between tiles, so it reuses a few
    /// buffers for all the states.
    unsummed: [Vec<TileBuffer<V>>; 2],
    /// `unsummed` after the sum over the lanes, as `(CHUNK / LANES, n)` vectors with one step in
    /// each lane.
    summed: [Vec<V>; 2],
    /// These four have a buffer for each tile of the panel. `z` lacks its factor of y until
    /// [`BackwardPass::write_gradients`]. `y` is the gradient of y before the gate, and `dt` is the
    /// gradient of dt divided by `ln 2`.
    z: Vec<TileBuffer<V>>,
    y: Vec<TileBuffer<V>>,
    drive: Vec<TileBuffer<V>>,
    dt: Vec<TileBuffer<V>>,

    /// The recomputed y before the gate, for each tile of the panel. This is not a gradient.
    pub replayed_y: Vec<TileBuffer<V>>,
    /// For the `K` states being processed: `K` buffers of each step's decay, then `K` buffers of
    /// the state before each step.
    history: Vec<TileBuffer<V>>,
}

impl<'a, V: Vector> BackwardPass<'a, V> {
    #[inline(always)]
    pub fn new(scan: &'a Scan, arrays: &'a Backward, block: &Block, panel_tiles: usize) -> Self {
        let (n, tiles) = (scan.n(), block.channels.len().div_ceil(V::LANES));
        let slots = if tiles == 1 { V::REGISTER_BLOCK } else { n };
        let summed = vec![V::zero(); CHUNK / V::LANES * n];
        BackwardPass {
            scan,
            arrays,
            tiles,
            state: PerTile::load(None, block, n),
            a: PerTile::load(None, block, n),
            d: PerTile::load(None, block, 1),
            bias: PerTile::load(None, block, 1),
            unsummed: [TileBuffer::zeros(slots), TileBuffer::zeros(slots)],
            summed: [summed.clone(), summed],
            z: TileBuffer::zeros(panel_tiles),
            y: TileBuffer::zeros(panel_tiles),
            drive: TileBuffer::zeros(panel_tiles),
            dt: TileBuffer::zeros(panel_tiles),
            replayed_y: TileBuffer::zeros(panel_tiles),
            history: TileBuffer::zeros(2 * V::REGISTER_BLOCK),
        }
    }

    /// The total cost that [`Inputs::load_panel`] and [`BackwardPass::run`] give to their
    /// [`Schedule`].
    #[inline(always)]
    pub fn cost(&self) -> usize {
        SOFTPLUS_COST + 2 * self.scan.n() + 2
    }

    /// Writes the panel's gradients of u, delta and z. `replayed_y` must hold the skip term `D u`,
    /// and `start` the states before the chunk.
    #[inline(always)]
    pub fn run(&mut self, inputs: &Inputs<V>, start: &PerTile<V>, mut before: Schedule) {
        outlined!(V, {
            self.backward_gate(inputs, before.share(1));
            let (n, mut schedule) = (self.scan.n(), before);
            for tile in 0..inputs.panel.width::<V>() {
                let (start, together) = (&start[inputs.first + tile], n - n % V::REGISTER_BLOCK);
                schedule = before;
                for k in (0..together).step_by(V::REGISTER_BLOCK) {
                    let ahead =
                        [(); 2].map(|()| Share::new(schedule.share(V::REGISTER_BLOCK), tile));
                    match V::REGISTER_BLOCK {
                        4 => self.backward_states::<4>(inputs, tile, k, start, ahead),
                        _ => self.backward_states::<2>(inputs, tile, k, start, ahead),
                    }
                }
                for k in together..n {
                    inputs.decays(
                        tile,
                        k,
                        &mut self.history[0],
                        Share::new(schedule.share(1), tile),
                    );
                    let ahead = [Share::new(&[], tile), Share::new(schedule.share(1), tile)];
                    self.backward_states::<1>(inputs, tile, k, start, ahead);
                }
            }
            self.write_gradients(inputs, schedule.share(1));
        })
    }

    /// Writes a chunk's gradients of B and C, which are `(n, steps)`, after its last panel.
    #[inline(always)]
    pub fn store_sums(&self, outputs: &[Output; 2]) {
        for (output, summed) in outputs.iter().zip(&self.summed) {
            let steps = pieces(0..output.view().shape()[1], V::LANES);
            for (some, sums) in steps.zip(summed.chunks(self.scan.n())) {
                output.store(0, &some, sums);
            }
        }
    }

    /// Takes the gradient of y back through the gate.
    #[inline(always)]
    fn backward_gate(&mut self, inputs: &Inputs<V>, ahead: &[TileStream]) {
        let grad_y = PanelReader::new(&self.arrays.grad_y, &inputs.panel, &mut self.y);
        let mut z = None;
        if let Some(given) = &self.scan.z {
            z = Some(PanelReader::new(given, &inputs.panel, &mut self.z));
        }
        for t in inputs.unrolled_steps() {
            for tile in 0..inputs.panel.width::<V>() {
                Share::new(ahead, tile).fetch::<UNROLLED_STEPS>(t);
                let mut grad = grad_y.read(tile, t, &self.y[tile]);
                if let Some(z) = &z {
                    let (gates, mut slopes) = math::silu_all(&z.read(tile, t, &self.z[tile]));
                    for i in 0..UNROLLED_STEPS {
                        (grad[i], slopes[i]) = (grad[i] * gates[i], grad[i] * slopes[i]);
                    }
                    self.z[tile].set(t, slopes);
                }
                self.y[tile].set(t, grad);
                self.drive[tile].set(t, [V::zero(); UNROLLED_STEPS]);
                self.dt[tile].set(t, [V::zero(); UNROLLED_STEPS]);
            }
        }
    }

    /// Turns the gradients of the drive and of dt into the gradients of u and delta, and writes
    /// those and the gradient of z.
    #[inline(always)]
    fn write_gradients(&mut self, inputs: &Inputs<V>, ahead: &[TileStream]) {
        let Scan { scale_input, delta_softplus, d: given_d, .. } = *self.scan;
        let Inputs { panel, runs, first, .. } = inputs;
        let u = PanelWriter::new(&self.arrays.grad.u, panel, runs);
        let delta = PanelWriter::new(&self.arrays.grad.delta, panel, runs);
        let z = self.arrays.grad.z.map(|grad_z| PanelWriter::new(&grad_z, panel, runs));
        // Masked steps, and steps past the chunk's end, may hold NaN and must stay out of the sums.
        let mut is_unmasked = [false; CHUNK];
        runs.iter().for_each(|run| is_unmasked[run.steps.clone()].fill(true));
        let mut sums = [[V::zero(); 2]; PANEL_TILES];
        for t in inputs.unrolled_steps() {
            for tile in 0..panel.width::<V>() {
                Share::new(ahead, tile).fetch::<UNROLLED_STEPS>(t);
                let [mut grad_u, mut grad_dt, grad_y]: [[V; UNROLLED_STEPS]; 3] =
                    [self.drive[tile].get(t), self.dt[tile].get(t), self.y[tile].get(t)];
                let [values, dt, slope]: [[V; UNROLLED_STEPS]; 3] =
                    [inputs.u[tile].get(t), inputs.dt[tile].get(t), inputs.slope[tile].get(t)];
                let (d, [mut grad_d, mut grad_bias]) = (inputs.d[first + tile][0], sums[tile]);
                for i in 0..UNROLLED_STEPS {
                    grad_dt[i] = grad_dt[i] * V::constant(LN_2);
                    if scale_input {
                        grad_dt[i] = grad_u[i].mul_add(values[i], grad_dt[i]);
                        grad_u[i] = grad_u[i] * dt[i];
                    }
                    if given_d.is_some() {
                        grad_u[i] = d.mul_add(grad_y[i], grad_u[i]);
                    }
                    if delta_softplus {
                        grad_dt[i] = grad_dt[i] * slope[i];
                    }
                    if is_unmasked[t + i] {
                        grad_d = grad_y[i].mul_add(values[i], grad_d);
                        grad_bias = grad_bias + grad_dt[i];
                    }
                }
                sums[tile] = [grad_d, grad_bias];
                u.write(tile, t, grad_u, &mut self.drive[tile]);
                delta.write(tile, t, grad_dt, &mut self.dt[tile]);
                if let Some(z) = &z {
                    let (mut grad_z, y) =
                        (self.z[tile].get(t), self.replayed_y[tile].get::<UNROLLED_STEPS>(t));
                    for i in 0..UNROLLED_STEPS {
                        grad_z[i] = grad_z[i] * y[i];
                    }
                    z.write(tile, t, grad_z, &mut self.z[tile]);
                }
            }
        }
        for tile in 0..panel.width::<V>() {
            self.d[first + tile][0] = self.d[first + tile][0] + sums[tile][0];
            self.bias[first + tile][0] = self.bias[first + tile][0] + sums[tile][1];
        }
        u.finish(panel, runs, &mut self.drive);
        delta.finish(panel, runs, &mut self.dt);
        if let Some(z) = &z {
            z.finish(panel, runs, &mut self.z);
        }
    }

    /// Takes states `first..first + K` of one tile of the panel forward through the chunk, and then
    /// takes their gradients back. If `K` is 1, the decays must already be in `history[0]`.
    #[inline(always)]
    fn backward_states<const K: usize>(
        &mut self,
        inputs: &Inputs<V>,
        tile: usize,
        first: usize,
        start: &[V],
        ahead: [Share; 2],
    ) {
        let (block_tile, dts, drives) =
            (inputs.first + tile, &inputs.dt[tile], &inputs.drive[tile]);
        let (b, c) = (&inputs.b[first..][..K], &inputs.c[first..][..K]);
        let slot = if self.tiles == 1 { 0 } else { first };
        let [grad_b, grad_c] = &mut self.unsummed;
        let (grad_b, grad_c) = (&mut grad_b[slot..][..K], &mut grad_c[slot..][..K]);
        let (grad_ys, ys, history) =
            (&self.y[tile], &mut self.replayed_y[tile], &mut self.history[..2 * K]);
        let [mut a, mut h, mut grad_h, mut grad_a] = [[V::zero(); K]; 4];
        a.copy_from_slice(&inputs.a[block_tile][first..][..K]);
        h.copy_from_slice(&start[first..][..K]);
        for run in &inputs.runs {
            if run.reset {
                h = [V::zero(); K];
            }
            for steps in pieces(run.steps.clone(), FLUSH_EVERY) {
                ahead[0].fetch_rest(&steps);
                for t in steps.start..steps.end.min(CHUNK) {
                    ahead[0].fetch_first::<1>(t);
                    let (drive, grad_y, mut y) = (drives[t], grad_ys[t], ys[t]);
                    let decays = if K == 1 { [history[0][t]; K] } else { math::decays(dts[t], &a) };
                    for k in 0..K {
                        (history[k][t], history[K + k][t]) = (decays[k], h[k]);
                        h[k] = decays[k].mul_add(h[k], V::splat(b[k][t]) * drive);
                        y = V::splat(c[k][t]).mul_add(h[k], y);
                        grad_c[k][t] = grad_y.mul_add(h[k], grad_c[k][t]);
                    }
                    ys[t] = y;
                }
                math::flush_all(&mut h);
            }
        }

        let (grad_drives, grad_dts) = (&mut self.drive[tile], &mut self.dt[tile]);
        grad_h.copy_from_slice(&self.state[block_tile][first..][..K]);
        for run in inputs.runs.iter().rev() {
            for steps in pieces(run.steps.clone(), FLUSH_EVERY).rev() {
                ahead[1].fetch_rest(&steps);
                for t in (steps.start..steps.end.min(CHUNK)).rev() {
                    ahead[1].fetch_first::<1>(t);
                    let (dt, drive, grad_y) = (dts[t], drives[t], grad_ys[t]);
                    let (mut grad_drive, mut grad_dt) = (grad_drives[t], grad_dts[t]);
                    for k in 0..K {
                        let grad_after = V::splat(c[k][t]).mul_add(grad_y, grad_h[k]);
                        grad_b[k][t] = grad_after.mul_add(drive, grad_b[k][t]);
                        grad_drive = V::splat(b[k][t]).mul_add(grad_after, grad_drive);
                        grad_h[k] = grad_after * history[k][t];
                        let grad_exponent = grad_h[k] * history[K + k][t];
                        grad_a[k] = grad_exponent.mul_add(dt, grad_a[k]);
                        grad_dt = grad_exponent.mul_add(a[k], grad_dt);
                    }
                    (grad_drives[t], grad_dts[t]) = (grad_drive, grad_dt);
                }
                math::flush_all(&mut grad_h);
            }
            if run.reset {
                grad_h = [V::zero(); K];
            }
        }
        self.state[block_tile][first..][..K].copy_from_slice(&grad_h);
        for k in 0..K {
            self.a[block_tile][first + k] = self.a[block_tile][first + k] + grad_a[k];
        }
        if block_tile + 1 == self.tiles {
            self.sum_lanes(slot, first..first + K, inputs.panel.steps.len());
        }
    }

    /// Sums the gradients of B and C for these states over the lanes, into `summed`. The states'
    /// buffers in `unsummed` start at `slot`, and are cleared.
    #[inline(always)]
    fn sum_lanes(&mut self, slot: usize, states: Range<usize>, steps: usize) {
        for (unsummed, summed) in self.unsummed.iter_mut().zip(&mut self.summed) {
            for (k, lanes) in states.clone().zip(&mut unsummed[slot..]) {
                for piece in 0..steps.div_ceil(V::LANES) {
                    let lanes = &mut lanes[piece * V::LANES..][..V::LANES];
                    summed[piece * self.scan.n() + k] = V::sum_each(lanes);
                    for lane in lanes {
                        *lane = V::zero();
                    }
                }
            }
        }
    }
}
