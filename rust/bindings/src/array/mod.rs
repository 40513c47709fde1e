//! The kinds of array that kernels take, read from NumPy arrays and CPU tensors.

mod memory;

use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use vortex_core::array::{Output, View};

use self::memory::{Element, Memory};

/// An array of floats, which kernels use in place.
pub struct Array {
    /// Keeps the memory alive. `view` is lent out only for as long as the `Array` is borrowed.
    _owner: Py<PyAny>,
    view: View<'static>,
    writable: bool,
}

impl<'py> FromPyObject<'_, 'py> for Array {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let Memory { owner, data, element, shape, strides, writable } = Memory::of(&object)?;
        let Element::Float(dtype) = element else {
            return Err(PyTypeError::new_err("expected floats"));
        };
        // SAFETY: the promise of `Memory`, whose owner is kept.
        let view = unsafe { View::from_raw(data, dtype, &shape, &strides) };
        Ok(Array { _owner: owner, view, writable })
    }
}

impl Array {
    pub fn view(&self) -> View<'_> {
        self.view
    }

    pub fn output(&self) -> PyResult<Output<'_>> {
        if !self.writable {
            return Err(PyValueError::new_err("an output array is read-only"));
        }
        // SAFETY: the memory is writable, and the Python layer refuses outputs that overlap
        // themselves.
        Ok(unsafe { Output::from_view(self.view) })
    }
}

/// A copy of `(batch, length)` booleans, in C order.
pub struct Booleans(pub Vec<u8>);

impl<'py> FromPyObject<'_, 'py> for Booleans {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let memory = Memory::of(&object)?;
        match memory.element {
            Element::Bool => copy::<u8, u8>(&memory).map(Booleans),
            _ => Err(PyTypeError::new_err("expected booleans")),
        }
    }
}

/// A copy of one integer for each sequence.
pub struct Integers(pub Vec<i64>);

impl<'py> FromPyObject<'_, 'py> for Integers {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let memory = Memory::of(&object)?;
        match memory.element {
            Element::Int32 => copy::<i32, i64>(&memory).map(Integers),
            Element::Int64 => copy::<i64, i64>(&memory).map(Integers),
            _ => Err(PyTypeError::new_err("expected int32 or int64")),
        }
    }
}

/// The values of an array of up to two axes. `T` is an integer of the elements' size.
fn copy<T: Copy, U: From<T>>(memory: &Memory) -> PyResult<Vec<U>> {
    assert_eq!(size_of::<T>(), memory.element.size());
    let ([rows, columns, 1, 1], [down, across, ..]) = (memory.shape, memory.strides) else {
        return Err(PyValueError::new_err("it has more than 2 axes"));
    };
    let (mut values, count) = (Vec::new(), rows.saturating_mul(columns));
    values.try_reserve_exact(count).map_err(|error| PyMemoryError::new_err(error.to_string()))?;
    for i in 0..rows.min(count) as isize {
        values.extend((0..columns as isize).map(|j| {
            // SAFETY: the element exists, by the promise of `Memory`, and any bits make an integer.
            U::from(unsafe {
                memory.data.offset(i * down + j * across).cast::<T>().read_unaligned()
            })
        }));
    }
    Ok(values)
}
