//! Reads and writes one panel of a `(batch, length, dim)` array: in place if the array's layout
//! allows, and otherwise through a copy of each tile.

use crate::array::{InPlace, InPlaceOutput, Output, View};
use crate::ops::common::{Run, TileBuffer, clear_masked};
use crate::runtime::plan::Panel;
use crate::simd::Vector;

/// Steps whose activations are computed side by side. Steps past a chunk's end hold stale values,
/// which are never used.
pub const UNROLLED_STEPS: usize = 4;

pub struct PanelReader<'a, V>(Option<InPlace<'a, V>>);

impl<'a, V: Vector> PanelReader<'a, V> {
    /// Fills `copies` if the panel cannot be read in place. Each call of [`PanelReader::read`] must
    /// be given `copies[tile]`.
    #[inline(always)]
    pub fn new(array: &View<'a>, panel: &Panel, copies: &mut [TileBuffer<V>]) -> Self {
        let array = array.at(0, panel.sequence);
        let in_place = array.in_place(&panel.steps, &panel.channels, UNROLLED_STEPS);
        if in_place.is_none() {
            for (channels, copy) in panel.tiles::<V>().zip(copies) {
                array.load(panel.steps.start, &channels, &mut copy[..panel.steps.len()]);
            }
        }
        PanelReader(in_place)
    }

    #[inline(always)]
    pub fn read(&self, tile: usize, t: usize, copy: &TileBuffer<V>) -> [V; UNROLLED_STEPS] {
        match &self.0 {
            Some(panel) => panel.read(t, tile),
            None => copy.get(t),
        }
    }
}

pub struct PanelWriter<'a, V> {
    array: Output<'a>,
    in_place: Option<InPlaceOutput<'a, V>>,
}

impl<'a, V: Vector> PanelWriter<'a, V> {
    /// Masked steps must be written as 0, so a panel that has any goes through the copies, where
    /// [`PanelWriter::finish`] clears those steps.
    #[inline(always)]
    pub fn new(array: &Output<'a>, panel: &Panel, runs: &[Run]) -> Self {
        let array = array.at(0, panel.sequence);
        let is_unmasked =
            runs.iter().map(|run| run.steps.len()).sum::<usize>() == panel.steps.len();
        let in_place =
            array.in_place(&panel.steps, &panel.channels, UNROLLED_STEPS).filter(|_| is_unmasked);
        PanelWriter { array, in_place }
    }

    #[inline(always)]
    pub fn is_in_place(&self) -> bool {
        self.in_place.is_some()
    }

    #[inline(always)]
    pub fn write(
        &self,
        tile: usize,
        t: usize,
        values: [V; UNROLLED_STEPS],
        copy: &mut TileBuffer<V>,
    ) {
        match &self.in_place {
            Some(panel) => panel.write(t, tile, values),
            None => copy.set(t, values),
        }
    }

    #[inline(always)]
    pub fn finish(&self, panel: &Panel, runs: &[Run], copies: &mut [TileBuffer<V>]) {
        if self.in_place.is_none() {
            for (channels, copy) in panel.tiles::<V>().zip(copies) {
                let values = &mut copy[..panel.steps.len()];
                clear_masked(runs, values);
                self.array.store(panel.steps.start, &channels, values);
            }
        }
    }
}
