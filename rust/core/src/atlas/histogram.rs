//! Counts of rows by norm, from which a median is found without keeping the norms.

/// A norm's bin is its `f64` bits without this many of the lowest, which makes a bin 1 part in
/// 2,048 wide.
const DROPPED_BITS: u32 = 41;

/// A sparse histogram with logarithmic bins. Merging gives the same result in any order.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Histogram {
    /// The bins that have rows, in ascending order, each with its count.
    pub bins: Vec<(u32, u64)>,
}

impl Histogram {
    /// Leaves out norms that are not finite.
    #[inline(always)]
    pub fn of(norms: &[f64]) -> Self {
        let bin = |norm: f64| (norm.abs().to_bits() >> DROPPED_BITS) as u32;
        let mut found: Vec<u32> = norms.iter().map(|&norm| bin(norm)).collect();
        let low = found.iter().copied().fold(u32::MAX, u32::min);
        let high = found.iter().copied().fold(0, u32::max);
        let mut bins = Vec::new();
        // For a narrow range of bins, counting is quicker than sorting.
        if low <= high && (high - low) as usize <= 16 * found.len() {
            let mut counts = vec![0u64; (high - low) as usize + 1];
            found.iter().for_each(|bin| counts[(bin - low) as usize] += 1);
            // Every bin is written, and an empty bin is then overwritten by the next. A branch on
            // emptiness would often be mispredicted.
            bins.resize(counts.len().min(found.len()) + 1, (0, 0));
            let mut filled = 0;
            for (bin, count) in (low..).zip(counts) {
                bins[filled] = (bin, count);
                filled += usize::from(count > 0);
            }
            bins.truncate(filled);
        } else {
            found.sort_unstable();
            bins.extend(found.chunk_by(u32::eq).map(|run| (run[0], run.len() as u64)));
        }
        bins.truncate(bins.partition_point(|&(own, _)| own < bin(f64::INFINITY)));
        Histogram { bins }
    }

    pub fn merged(&self, other: &Histogram) -> Histogram {
        let (a, b) = (&self.bins, &other.bins);
        let (mut bins, mut i, mut j) = (Vec::with_capacity(a.len() + b.len()), 0, 0);
        while i < a.len() && j < b.len() {
            let (takes_a, takes_b) = (a[i].0 <= b[j].0, b[j].0 <= a[i].0);
            let count = a[i].1 * u64::from(takes_a) + b[j].1 * u64::from(takes_b);
            bins.push((a[i].0.min(b[j].0), count));
            (i, j) = (i + usize::from(takes_a), j + usize::from(takes_b));
        }
        bins.extend(a[i..].iter().chain(&b[j..]));
        Histogram { bins }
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
    let rest = Histogram::of(&[&norms[300..], &[f64::NAN, f64::INFINITY]].concat());
    let merged = Histogram::of(&norms[..300]).merged(&rest);
    assert_eq!(merged, Histogram::of(&norms));
    assert_eq!(merged.count(), 1001);
    assert!((1.05..1.0505).contains(&merged.median()));
}
