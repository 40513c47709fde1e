//! NumPy arrays as strided views of their own memory.
//!
//! rust-numpy's typed borrows do not fit here: `out` may be `x`, and arrays may be unaligned.

use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use vortex_core::array::{DType, MAX_AXES, Output, View};

/// A float array. bfloat16 arrives as uint16.
pub struct Array {
    /// Keeps the memory alive. The view is lent out only for as long as this is borrowed.
    _owner: Py<PyAny>,
    view: View<'static>,
    writable: bool,
}

impl<'py> FromPyObject<'_, 'py> for Array {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let array = object.cast::<PyUntypedArray>()?;
        let descriptor = array.dtype();
        let native = descriptor.is_native_byteorder() != Some(false) && array.ndim() <= MAX_AXES;
        let dtype = match (descriptor.kind(), descriptor.itemsize(), native) {
            (b'f', 2, true) => DType::F16,
            (b'u', 2, true) => DType::BF16,
            (b'f', 4, true) => DType::F32,
            (b'f', 8, true) => DType::F64,
            _ => return Err(PyTypeError::new_err(format!("unsupported array of {descriptor}"))),
        };
        // SAFETY: the pointer is a live array's, whose shape and strides stay within its memory.
        let (view, flags) = unsafe {
            let raw = &*array.as_array_ptr();
            (View::from_raw(raw.data.cast(), dtype, array.shape(), array.strides()), raw.flags)
        };
        let writable = flags & NPY_ARRAY_WRITEABLE != 0;
        Ok(Array { _owner: object.to_owned().unbind(), view, writable })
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
