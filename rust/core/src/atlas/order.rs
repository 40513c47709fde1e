//! The order in which passes visit rows.

use std::ops::Range;

use super::design::Waves;
use crate::array::pieces;

/// Sorts rows into buckets of nearby positions, and splits them into tasks of about `size` rows, so
/// that few tasks share a position. Returns the sorted rows and each task's range.
pub(super) fn partition_rows(
    rows: &[usize],
    waves: &Waves,
    size: usize,
) -> (Vec<usize>, Vec<Range<usize>>) {
    let (low, high) = waves.bounds;
    let tasks = rows.len().div_ceil(size) as u64;
    let shift = (high.abs_diff(low) / tasks + 1).next_power_of_two().ilog2();
    let bucket = |row| waves.key(row) >> shift;
    let sorted = if tasks == 1 { rows.to_vec() } else { sorted_by(rows, bucket) };
    let (mut ranges, mut start) = (Vec::new(), 0);
    while start < sorted.len() {
        // A bucket of less than half a task is joined to the next bucket.
        let last = bucket(sorted[(start + size / 2).min(sorted.len() - 1)]);
        let count = sorted[start..].partition_point(|&row| tasks == 1 || bucket(row) <= last);
        ranges.extend(pieces(start..start + count, count.div_ceil(count.div_ceil(size))));
        start += count;
    }
    (sorted, ranges)
}

/// The rows in order of position, and the number of rows at each position.
pub(super) fn by_position(rows: &[usize], waves: &Waves) -> (Vec<usize>, Vec<usize>) {
    let keys: Vec<i64> = rows.iter().map(|&row| waves.key(row)).collect();
    let order = sorted_by(&(0..rows.len()).collect::<Vec<_>>(), |i| keys[i]);
    let sizes = order.chunk_by(|&a, &b| keys[a] == keys[b]).map(<[usize]>::len).collect();
    (order.iter().map(|&i| rows[i]).collect(), sizes)
}

/// A stable sort of `rows`, in linear time for the usual narrow range of keys.
pub(super) fn sorted_by(rows: &[usize], key: impl Fn(usize) -> i64) -> Vec<usize> {
    let bounds = |(low, high): (i64, i64), &row| (low.min(key(row)), high.max(key(row)));
    let (low, high) = rows.iter().fold((i64::MAX, i64::MIN), bounds);
    let mut sorted = rows.to_vec();
    if low >= high {
        return sorted;
    }
    if high.abs_diff(low) > 4 * rows.len() as u64 {
        sorted.sort_by_key(|&row| key(row));
        return sorted;
    }
    let mut starts = vec![0; (high - low) as usize + 2];
    rows.iter().for_each(|&row| starts[(key(row) - low) as usize + 1] += 1);
    (1..starts.len()).for_each(|i| starts[i] += starts[i - 1]);
    for &row in rows {
        let place = &mut starts[(key(row) - low) as usize];
        sorted[*place] = row;
        *place += 1;
    }
    sorted
}

/// The distinct keys of `rows`, in ascending order. Every key must lie in `low..=high`.
pub fn distinct(rows: &[usize], (low, high): (i64, i64), key: impl Fn(usize) -> i64) -> Vec<i64> {
    if high.abs_diff(low) <= 4 * rows.len() as u64 {
        let mut is_present = vec![false; (high - low) as usize + 1];
        rows.iter().for_each(|&row| is_present[(key(row) - low) as usize] = true);
        return (low..).zip(is_present).filter_map(|(key, found)| found.then_some(key)).collect();
    }
    // Keys are mostly a few thousand small numbers, so this small cache catches nearly all repeats.
    let mut recent = vec![None; rows.len().next_power_of_two().min(1 << 14)];
    let slots = recent.len() - 1;
    let is_new = |&key: &i64| recent[key as usize & slots].replace(key) != Some(key);
    let mut keys: Vec<i64> = rows.iter().map(|&row| key(row)).filter(is_new).collect();
    keys.sort_unstable();
    keys.dedup();
    keys
}
