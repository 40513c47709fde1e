//! How much memory a strided array needs.

/// The bytes of a storage that a tensor reaches into, from its start: 0 if the tensor is empty, and
/// none if it is beyond counting. `offset` and `strides` are in elements of `size` bytes.
pub fn extent(offset: usize, shape: &[usize], strides: &[usize], size: usize) -> Option<usize> {
    assert_eq!(shape.len(), strides.len());
    if shape.contains(&0) {
        return Some(0);
    }
    let mut last = offset;
    for (&count, &stride) in shape.iter().zip(strides) {
        last = last.checked_add((count - 1).checked_mul(stride)?)?;
    }
    last.checked_add(1)?.checked_mul(size)
}
