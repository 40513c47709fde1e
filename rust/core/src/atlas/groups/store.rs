//! A table that grows by adding segments, so that existing rows are never copied.

use crate::atlas::aligned::Aligned;
use crate::runtime::error::Result;

/// Segments double in size up to this many values.
const SEGMENT: usize = 1 << 23;

pub(super) struct Store {
    width: usize,
    segments: Vec<Aligned>,
    /// For each segment, the number of rows up to its end.
    ends: Vec<usize>,
}

impl Store {
    pub fn new(width: usize) -> Self {
        Store { width, segments: Vec::new(), ends: Vec::new() }
    }

    /// Makes room for `rows` rows in all. New rows are zero.
    pub fn reserve(&mut self, rows: usize) -> Result<()> {
        let have = self.ends.last().copied().unwrap_or(0);
        if rows > have {
            // A fit of a single batch reserves twice, so the first two segments get no spare room.
            let spare = if self.segments.len() < 2 { 0 } else { have.min(SEGMENT / self.width) };
            let more = (rows - have).max(spare);
            self.segments.push(Aligned::zeros(more * self.width)?);
            self.ends.push(have + more);
        }
        Ok(())
    }

    pub fn row(&self, slot: usize) -> &[f64] {
        let index = self.ends.partition_point(|&end| end <= slot);
        let segment = &self.segments[index];
        &segment[segment.len() - (self.ends[index] - slot) * self.width..][..self.width]
    }

    /// The rows at these distinct slots, in the order given.
    pub fn rows_mut(&mut self, slots: &[usize]) -> Vec<&mut [f64]> {
        let mut order: Vec<usize> = (0..slots.len()).collect();
        order.sort_unstable_by_key(|&i| slots[i]);
        let mut found: Vec<&mut [f64]> = slots.iter().map(|_| Default::default()).collect();
        let mut rows = self.segments.iter_mut().flat_map(|part| part.chunks_exact_mut(self.width));
        let mut next = 0;
        for i in order {
            // `nth` takes constant time for each segment that it passes, however many rows it
            // skips.
            found[i] = rows.nth(slots[i] - next).expect("the slot was reserved");
            next = slots[i] + 1;
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_keep_their_values_across_segments() {
        let mut store = Store::new(8);
        for slot in 0..40 {
            store.reserve(slot + 1).unwrap();
            store.rows_mut(&[slot])[0].fill(slot as f64);
        }
        let slots = [39, 0, 16, 15, 3];
        let firsts: Vec<f64> = store.rows_mut(&slots).iter().map(|row| row[0]).collect();
        assert_eq!(firsts, slots.map(|slot| slot as f64));
        assert!((0..40).all(|slot| store.row(slot) == [slot as f64; 8]));
    }
}
