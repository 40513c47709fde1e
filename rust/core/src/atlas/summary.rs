//! What a fit needs to know about the row arguments before its pass over the activations.

/// Values that are summed before they join the total, which keeps rounding error low.
const BLOCK: usize = 256;

/// The lowest and the highest of `values` at these rows.
pub fn extent(values: &[i64], rows: &[usize]) -> (i64, i64) {
    let widen =
        |(low, high): (i64, i64), &row: &usize| (low.min(values[row]), high.max(values[row]));
    rows.iter().fold((i64::MAX, i64::MIN), widen)
}

/// The mean, population SD, minimum and maximum of `values` at `rows`, which must not be empty.
/// With `keys`, a row's value is `values[keys[row]]`, or minus infinity if the key is out of range.
pub fn spread(values: &[f64], keys: Option<&[i64]>, rows: &[usize]) -> [f64; 4] {
    let value = |row: usize| match keys {
        Some(keys) => values.get(keys[row] as usize).copied().unwrap_or(f64::NEG_INFINITY),
        None => values[row],
    };
    // Sums are of differences from the first value, so that a large mean costs no digits.
    let (origin, mut block) = (value(rows[0]), [0.0; BLOCK]);
    let (mut count, mut mean, mut squares, mut low, mut high) = (0.0, 0.0, 0.0, origin, origin);
    for rows in rows.chunks(BLOCK) {
        let (block, size) = (&mut block[..rows.len()], rows.len() as f64);
        for (found, &row) in block.iter_mut().zip(rows) {
            let value = value(row);
            low = if value < low { value } else { low };
            high = if value > high { value } else { high };
            *found = value - origin;
        }
        let own = sum(block, |value| value) / size;
        let (gap, share) = (own - mean, size / (count + size));
        squares += sum(block, |value| (value - own).powi(2)) + gap * gap * count * share;
        (mean, count) = (mean + gap * share, count + size);
    }
    [origin + mean, (squares / count).sqrt(), low, high]
}

/// Sums `term` of each value in eight independent chains, which the compiler vectorises.
fn sum(values: &[f64], term: impl Fn(f64) -> f64) -> f64 {
    let ((whole, rest), mut chains) = (values.as_chunks::<8>(), [0.0; 8]);
    for some in whole {
        (0..8).for_each(|i| chains[i] += term(some[i]));
    }
    chains.iter().sum::<f64>() + rest.iter().map(|&value| term(value)).sum::<f64>()
}

#[test]
fn a_large_mean_costs_no_digits() {
    let values: Vec<f64> = (0..1003).map(|i| 1e12 + i as f64).collect();
    let rows: Vec<usize> = (2..1003).collect();
    let [mean, sd, low, high] = spread(&values, None, &rows);
    assert_eq!([mean, low, high], [502.0, 2.0, 1002.0].map(|offset| 1e12 + offset));
    assert!((sd * sd / ((1001.0 * 1001.0 - 1.0) / 12.0) - 1.0).abs() < 1e-14);
    assert_eq!(spread(&values, Some(&[1, 1003]), &[0, 1])[2], f64::NEG_INFINITY);
}
