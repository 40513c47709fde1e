//! How much memory a strided array needs.

/// The number of bytes that a tensor's storage must have. Returns 0 if the tensor is empty, and
/// `None` if the number overflows `usize`. `offset` and `strides` are in elements of `size` bytes.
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
