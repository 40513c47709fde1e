//! What both passes do to a block before the recurrence: gather its inputs into vectors.

use std::f64::consts::LOG2_E;
use std::ops::Range;

use super::Scan;
use crate::array::{Lookahead, View};
use crate::plan::{Block, CHUNK, PerStrip, Run, Strip, pieces};
use crate::simd::{Vector, math};

/// Steps whose activations are computed side by side. Spare ones hold stale values, never used.
pub const GROUP: usize = 4;

/// The inputs of one block, at one chunk and one strip.
pub struct Inputs<'a, V: Vector> {
    scan: &'a Scan<'a>,
    block: &'a Block,
    /// `A log2(e)`, so that the decay is a power of two.
    pub a: PerStrip<V>,
    pub d: PerStrip<V>,
    bias: PerStrip<V>,

    pub steps: Range<usize>,
    pub runs: Vec<Run>,
    /// Indexed by state, then step, as is `c`.
    pub b: Vec<Strip<V::Scalar>>,
    pub c: Vec<Strip<V::Scalar>>,
    spare: Vec<V>,

    pub u: Strip<V>,
    /// With its bias, before softplus.
    pub delta: Strip<V>,
    pub z: Strip<V>,
    pub dt: Strip<V>,
    /// What B multiplies: `dt u`, or `u`.
    pub drive: Strip<V>,
}

impl<'a, V: Vector> Inputs<'a, V> {
    #[inline(always)]
    pub fn new(scan: &'a Scan, block: &'a Block) -> Self {
        let n = scan.n();
        let mut a = PerStrip::load(Some(scan.a), block, n);
        a.scale(LOG2_E);
        Inputs {
            scan,
            block,
            a,
            d: PerStrip::load(scan.d, block, 1),
            bias: PerStrip::load(scan.delta_bias, block, 1),
            steps: 0..0,
            runs: Vec::new(),
            b: vec![[V::Scalar::default(); CHUNK]; n],
            c: vec![[V::Scalar::default(); CHUNK]; n],
            spare: vec![V::zero(); n],
            u: [V::zero(); CHUNK],
            delta: [V::zero(); CHUNK],
            z: [V::zero(); CHUNK],
            dt: [V::zero(); CHUNK],
            drive: [V::zero(); CHUNK],
        }
    }

    #[inline(always)]
    pub fn load_chunk(&mut self, steps: Range<usize>) {
        let (scan, block) = (self.scan, self.block);
        let [_, length, dim, _] = scan.u.shape();
        scan.steps.runs(block.sequence * length + steps.start, steps.len(), &mut self.runs);
        for (from, to) in [(scan.b, &mut self.b), (scan.c, &mut self.c)] {
            let group = block.channels.start / (dim / from.shape()[2]);
            let from = from.at(2, group).at(0, block.sequence).transposed();
            for some in pieces(steps.clone(), V::LANES) {
                from.load(0, &some, &mut self.spare);
                for k in 0..to.len() {
                    self.spare[k].store(&mut to[k][some.start - steps.start..]);
                }
            }
        }
        self.steps = steps;
    }

    /// Loads a strip of the current chunk, and starts `y` off with the skip term.
    #[inline(always)]
    pub fn load_strip(&mut self, strip: usize, channels: &Range<usize>, y: &mut Strip<V>) {
        let (scan, count) = (self.scan, self.steps.len().min(CHUNK));
        let sources = [Some(scan.u), Some(scan.delta), scan.z];
        for (from, to) in sources.iter().zip([&mut self.u, &mut self.delta, &mut self.z]) {
            if let Some(from) = from {
                from.at(0, self.block.sequence).load(self.steps.start, channels, &mut to[..count]);
            }
        }
        let (bias, d) = (self.bias[strip][0], self.d[strip][0]);
        for t in pieces(0..count, GROUP).map(|group| group.start.min(CHUNK - GROUP)) {
            let mut dt = [bias; GROUP];
            for i in 0..GROUP {
                dt[i] = self.delta[t + i] + bias;
                self.delta[t + i] = dt[i];
            }
            if scan.delta_softplus {
                dt = math::softplus_all(dt);
            }
            for i in 0..GROUP {
                let u = self.u[t + i];
                self.dt[t + i] = dt[i];
                self.drive[t + i] = if scan.scale_input { dt[i] * u } else { u };
                y[t + i] = if scan.d.is_some() { d * u } else { V::zero() };
            }
        }
    }

    /// Prefetchers for u, delta, z and the `others`, which are `(batch, length, dim)` too.
    pub fn lookaheads(&self, others: &[Option<View<'a>>]) -> Vec<Lookahead<'a>> {
        let own = [Some(self.scan.u), Some(self.scan.delta), self.scan.z];
        let views = own.iter().chain(others).flatten();
        views.map(|view| Lookahead::new(view.at(0, self.block.sequence), V::LANES)).collect()
    }
}
