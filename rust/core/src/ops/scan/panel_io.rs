//! One band of a `(batch, length, dim)` array, as the loops of both passes see it: in place if
//! its layout allows, and otherwise through a copy of each strip.

use crate::array::{InPlace, InPlaceOutput, Output, View};
use crate::ops::common::{Buffer, Run, clear_masked};
use crate::runtime::plan::Band;
use crate::simd::Vector;

/// Steps whose activations are computed side by side. Spare ones hold stale values, never used.
pub const GROUP: usize = 4;

pub struct Reader<'a, V>(Option<InPlace<'a, V>>);

impl<'a, V: Vector> Reader<'a, V> {
    /// Every read must be given its strip's one of these `copies`.
    #[inline(always)]
    pub fn new(array: &View<'a>, band: &Band, copies: &mut [Buffer<V>]) -> Self {
        let array = array.at(0, band.sequence);
        let in_place = array.in_place(&band.steps, &band.channels, GROUP);
        if in_place.is_none() {
            for (channels, copy) in band.strips::<V>().zip(copies) {
                array.load(band.steps.start, &channels, &mut copy[..band.steps.len()]);
            }
        }
        Reader(in_place)
    }

    #[inline(always)]
    pub fn read(&self, strip: usize, t: usize, copy: &Buffer<V>) -> [V; GROUP] {
        match &self.0 {
            Some(band) => band.read(t, strip),
            None => copy.get(t),
        }
    }
}

pub struct Writer<'a, V> {
    array: Output<'a>,
    in_place: Option<InPlaceOutput<'a, V>>,
}

impl<'a, V: Vector> Writer<'a, V> {
    /// Steps outside the `runs` must become 0, which is done in the copies.
    #[inline(always)]
    pub fn new(array: &Output<'a>, band: &Band, runs: &[Run]) -> Self {
        let array = array.at(0, band.sequence);
        let is_unmasked = runs.iter().map(|run| run.steps.len()).sum::<usize>() == band.steps.len();
        let in_place = array.in_place(&band.steps, &band.channels, GROUP).filter(|_| is_unmasked);
        Writer { array, in_place }
    }

    #[inline(always)]
    pub fn is_in_place(&self) -> bool {
        self.in_place.is_some()
    }

    #[inline(always)]
    pub fn write(&self, strip: usize, t: usize, values: [V; GROUP], copy: &mut Buffer<V>) {
        match &self.in_place {
            Some(band) => band.write(t, strip, values),
            None => copy.set(t, values),
        }
    }

    #[inline(always)]
    pub fn finish(&self, band: &Band, runs: &[Run], copies: &mut [Buffer<V>]) {
        if self.in_place.is_none() {
            for (channels, copy) in band.strips::<V>().zip(copies) {
                let values = &mut copy[..band.steps.len()];
                clear_masked(runs, values);
                self.array.store(band.steps.start, &channels, values);
            }
        }
    }
}
