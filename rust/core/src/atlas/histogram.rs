//! Counts of rows by norm, from which a median is found without keeping the norms.

use super::order::sorted_by;

/// A bin is an `f64` without this many of its last bits, which leaves a width of 1 part in 2,048.
const DROPPED_BITS: u32 = 41;

/// It is small, and the same in whatever order its parts are merged.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Histogram {
    /// Each bin that has rows, in ascending order, and their number.
    pub bins: Vec<(u32, u64)>,
}

impl Histogram {
    /// Leaves out norms that are not finite.
    pub fn of(norms: &[f64]) -> Self {
        let bin = |norm: &f64| (norm.abs().to_bits() >> DROPPED_BITS) as usize;
        let found: Vec<usize> = norms.iter().filter(|norm| norm.is_finite()).map(bin).collect();
        let sorted = sorted_by(&found, |bin| bin as i64);
        let runs = sorted.chunk_by(usize::eq);
        Histogram { bins: runs.map(|run| (run[0] as u32, run.len() as u64)).collect() }
    }

    pub fn merge(&mut self, other: &Histogram) {
        self.bins.extend(&other.bins);
        // The stable sort finds the two runs, and merges them in linear time.
        self.bins.sort_by_key(|&(bin, _)| bin);
        self.bins.dedup_by(|later, kept| {
            let is_same = later.0 == kept.0;
            kept.1 += if is_same { later.1 } else { 0 };
            is_same
        });
    }

    /// The upper edge of each bin, and its count.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (f64, u64)> {
        let edge = |bin: u32| f64::from_bits((u64::from(bin) + 1) << DROPPED_BITS);
        self.bins.iter().map(move |&(bin, count)| (edge(bin), count))
    }

    pub fn count(&self) -> u64 {
        self.bins.iter().map(|(_, count)| count).sum()
    }

    /// The upper edge of the median's bin, or infinity if there are no rows.
    pub fn median(&self) -> f64 {
        let (total, mut seen) = (self.count(), 0);
        let reaches_half = |&(_, count): &(f64, u64)| {
            seen += count;
            2 * seen >= total
        };
        self.iter().find(reaches_half).map_or(f64::INFINITY, |(edge, _)| edge)
    }
}

#[test]
fn parts_merge_into_the_whole() {
    let norms: Vec<f64> = (0..1001).map(|i| 1.0 + f64::from(i * 37 % 1001) / 1e4).collect();
    let mut merged = Histogram::of(&norms[..300]);
    merged.merge(&Histogram::of(&[&norms[300..], &[f64::NAN, f64::INFINITY]].concat()));
    assert_eq!(merged, Histogram::of(&norms));
    assert_eq!(merged.count(), 1001);
    assert!((1.05..1.0505).contains(&merged.median()));
}
