//! NumPy arrays and torch tensors as strided views of their own memory.
//!
//! rust-numpy's typed borrows do not fit here: `out` may be `x`, and arrays may be unaligned.
//! Tensors are read through their own attributes, because converting each to NumPy first would cost
//! more than a one-token kernel does.

use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use vortex_core::array::{DType, MAX_AXES, Output, View};

/// A float array or CPU tensor. NumPy's bfloat16 arrives as uint16.
pub struct Array {
    /// Keeps the memory alive. The view is lent out only for as long as this is borrowed.
    _owner: Py<PyAny>,
    view: View<'static>,
    writable: bool,
}

impl<'py> FromPyObject<'_, 'py> for Array {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (view, writable) = match object.cast::<PyUntypedArray>() {
            Ok(array) => from_numpy(&array)?,
            Err(_) => (from_torch(&object)?, true),
        };
        Ok(Array { _owner: object.to_owned().unbind(), view, writable })
    }
}

fn from_numpy(array: &Bound<PyUntypedArray>) -> PyResult<(View<'static>, bool)> {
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
    unsafe {
        let raw = &*array.as_array_ptr();
        let view = View::from_raw(raw.data.cast(), dtype, array.shape(), array.strides());
        Ok((view, raw.flags & NPY_ARRAY_WRITEABLE != 0))
    }
}

fn from_torch(tensor: &Bound<PyAny>) -> PyResult<View<'static>> {
    static DTYPES: PyOnceLock<Vec<(Py<PyAny>, DType)>> = PyOnceLock::new();
    let py = tensor.py();
    let dtypes = DTYPES.get_or_try_init(py, || {
        let torch = py.import("torch")?;
        let names = ["float32", "bfloat16", "float16", "float64"].into_iter();
        let pairs = names.zip([DType::F32, DType::BF16, DType::F16, DType::F64]);
        pairs
            .map(|(name, dtype)| Ok((torch.getattr(name)?.unbind(), dtype)))
            .collect::<PyResult<_>>()
    })?;
    let given = tensor.getattr(intern!(py, "dtype"))?;
    let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
    let mut strides: Vec<isize> = tensor.call_method0(intern!(py, "stride"))?.extract()?;
    let data: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    // A tensor whose storage was freed, as sharded training does, keeps its shape.
    let readable = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
        && shape.len() <= MAX_AXES
        && (data != 0 || shape.contains(&0));
    let Some(&(_, dtype)) = dtypes.iter().find(|(known, _)| readable && given.is(known)) else {
        return Err(PyTypeError::new_err("expected a float tensor with its data on the CPU"));
    };
    strides.iter_mut().for_each(|stride| *stride *= dtype.size() as isize);
    // SAFETY: these describe a live CPU tensor, which stays within its storage.
    Ok(unsafe { View::from_raw(data as *mut u8, dtype, &shape, &strides) })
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
