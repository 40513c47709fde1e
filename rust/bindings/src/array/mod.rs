//! The kinds of array that kernels take, and structs of them that are filled by name.

mod memory;

use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use vortex_core::array::{Output, View};
use vortex_core::ops::common::Steps;

use self::memory::{Element, Memory};

/// Defines a struct whose fields come from the attributes of the same names. Unlike PyO3's derive,
/// it keeps an error's type and message, and adds the name.
macro_rules! by_name {
    ($(#[$doc:meta])* struct $name:ident { $($field:ident: $kind:ty,)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub struct $name { $($field: $kind,)* }

        impl<'py> FromPyObject<'_, 'py> for $name {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
                Ok($name { $($field: $crate::array::field(
                    &object,
                    pyo3::intern!(object.py(), stringify!($field)),
                )?,)* })
            }
        }
    };
}
pub(crate) use by_name;

pub fn field<'py, T>(object: &Bound<'py, PyAny>, name: &Bound<'py, PyString>) -> PyResult<T>
where
    T: for<'a> FromPyObject<'a, 'py, Error = PyErr>,
{
    object.getattr(name)?.extract().map_err(|error: PyErr| {
        let py = object.py();
        PyErr::from_type(error.get_type(py), format!("{name} cannot be read: {}", error.value(py)))
    })
}

/// Floats, used where they lie.
pub struct Array {
    /// Keeps the memory alive. The view is lent out only for as long as this is borrowed.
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
        // SAFETY: it is writable, and the Python layer refuses outputs that overlap themselves.
        Ok(unsafe { Output::from_view(self.view) })
    }
}

pub fn view(array: &Option<Array>) -> Option<View<'_>> {
    array.as_ref().map(Array::view)
}

pub fn output(array: &Option<Array>) -> PyResult<Option<Output<'_>>> {
    array.as_ref().map(Array::output).transpose()
}

/// A copy of `(batch, length)` booleans, in C order.
pub struct Flags(Vec<u8>);

impl<'py> FromPyObject<'_, 'py> for Flags {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let memory = Memory::of(&object)?;
        match memory.element {
            Element::Bool => copy::<u8, u8>(&memory).map(Flags),
            _ => Err(PyTypeError::new_err("expected booleans")),
        }
    }
}

pub fn steps<'a>(reset: &'a Option<Flags>, mask: &'a Option<Flags>) -> Steps<'a> {
    let [reset, mask] = [reset, mask].map(|flags| flags.as_ref().map(|flags| &flags.0[..]));
    Steps { reset, mask }
}

/// A copy of one integer for each sequence.
pub struct Integers(Vec<i64>);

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

pub fn integers(given: &Option<Integers>) -> Option<&[i64]> {
    given.as_ref().map(|integers| &integers.0[..])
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
