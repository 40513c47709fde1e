//! Finds the memory of a NumPy array or a CPU tensor, and keeps that memory alive.
//!
//! rust-numpy's typed borrows do not fit here: `out` may be `x`, and arrays may be unaligned.
//! Tensors are read through their own attributes. Converting a tensor to NumPy would cost more than
//! a one-token kernel does, and would leave the tensor's storage impossible to resize.

use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use vortex_core::array::{MAX_AXES, extent};
use vortex_core::simd::DType;

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    Float(DType),
    Bool,
    Int32,
    Int64,
}

impl Element {
    pub fn size(self) -> usize {
        match self {
            Element::Float(dtype) => dtype.size(),
            Element::Bool => 1,
            Element::Int32 => 4,
            Element::Int64 => 8,
        }
    }
}

/// Every element that `shape` and `strides` reach from `data` exists for as long as `owner` does.
pub struct Memory {
    /// The NumPy array, or a tensor's storage. Holding the tensor would not be enough, since
    /// another thread may give the tensor a new storage.
    pub owner: Py<PyAny>,
    pub data: *mut u8,
    pub element: Element,
    /// Padded at the end with axes of size 1.
    pub shape: [usize; MAX_AXES],
    /// In bytes.
    pub strides: [isize; MAX_AXES],
    pub writable: bool,
}

impl Memory {
    pub fn of(object: &Bound<PyAny>) -> PyResult<Self> {
        object.cast::<PyUntypedArray>().map_or_else(|_| Self::of_tensor(object), Self::of_array)
    }

    /// NumPy's bfloat16 arrives as uint16.
    fn of_array(array: &Bound<PyUntypedArray>) -> PyResult<Self> {
        let (descriptor, axes) = (array.dtype(), array.ndim());
        let native = descriptor.is_native_byteorder() != Some(false) && axes <= MAX_AXES;
        let element = match (descriptor.kind(), descriptor.itemsize(), native) {
            (b'f', 2, true) => Element::Float(DType::F16),
            (b'u', 2, true) => Element::Float(DType::BF16),
            (b'f', 4, true) => Element::Float(DType::F32),
            (b'f', 8, true) => Element::Float(DType::F64),
            (b'b', 1, true) => Element::Bool,
            _ => return Err(PyTypeError::new_err(format!("unsupported array of {descriptor}"))),
        };
        let (mut shape, mut strides) = ([1; MAX_AXES], [0; MAX_AXES]);
        shape[..axes].copy_from_slice(array.shape());
        strides[..axes].copy_from_slice(array.strides());
        // SAFETY: the pointer is a live array's.
        let raw = unsafe { &*array.as_array_ptr() };
        let (owner, writable) = (array.clone().into(), raw.flags & NPY_ARRAY_WRITEABLE != 0);
        Ok(Memory { owner, data: raw.data.cast(), element, shape, strides, writable })
    }

    /// A tensor keeps its shape when its storage is freed or shrunk, as happens in sharded
    /// training, and a subclass can report anything. So only the storage is trusted, and the shape,
    /// strides and offset are checked against it.
    fn of_tensor(tensor: &Bound<PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let torch = Torch::get(py)?;
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, element)) = torch.elements.iter().find(|(known, _)| dtype.is(known)) else {
            return Err(PyTypeError::new_err(format!("unsupported tensor of {dtype}")));
        };
        let shape = axes(&tensor.getattr(intern!(py, "shape"))?, 1)?;
        let strides = axes(&tensor.call_method0(intern!(py, "stride"))?, 0)?;
        let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let (start, bytes) = torch.locate(&storage)?;

        let size = element.size();
        let needed = extent(offset, &shape, &strides, size).unwrap_or(usize::MAX);
        if needed > bytes {
            return Err(PyValueError::new_err(format!(
                "it needs {needed} bytes of storage and has {bytes}; was that freed or shrunk?"
            )));
        }
        // The arithmetic wraps only for an empty tensor or an axis of size 1, where the result is
        // never used.
        let data = start.wrapping_add(offset.wrapping_mul(size)) as *mut u8;
        let strides = strides.map(|stride| stride.wrapping_mul(size) as isize);
        Ok(Memory { owner: storage.unbind(), data, element, shape, strides, writable: true })
    }
}

fn axes(tuple: &Bound<PyAny>, rest: usize) -> PyResult<[usize; MAX_AXES]> {
    let (tuple, mut all) = (tuple.cast::<PyTuple>()?, [rest; MAX_AXES]);
    if tuple.len() > MAX_AXES {
        return Err(PyValueError::new_err(format!("it has more than {MAX_AXES} axes")));
    }
    for (axis, value) in all.iter_mut().zip(tuple.iter_borrowed()) {
        *axis = value.extract()?;
    }
    Ok(all)
}

/// What is needed of the `torch` module, looked up once.
struct Torch {
    elements: Vec<(Py<PyAny>, Element)>,
    cpu: Py<PyAny>,
    storage: Py<PyAny>,
    /// Methods taken from the class, which an instance cannot shadow.
    data_ptr: Py<PyAny>,
    nbytes: Py<PyAny>,
}

impl Torch {
    fn get(py: Python<'_>) -> PyResult<&Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let elements = [
                ("float32", Element::Float(DType::F32)),
                ("bfloat16", Element::Float(DType::BF16)),
                ("float16", Element::Float(DType::F16)),
                ("float64", Element::Float(DType::F64)),
                ("bool", Element::Bool),
                ("int32", Element::Int32),
                ("int64", Element::Int64),
            ]
            .map(|(name, element)| Ok((torch.getattr(name)?.unbind(), element)));
            let storage = torch.getattr("UntypedStorage")?;
            Ok(Torch {
                elements: elements.into_iter().collect::<PyResult<_>>()?,
                cpu: torch.call_method1("device", ("cpu",))?.unbind(),
                data_ptr: storage.getattr("data_ptr")?.unbind(),
                nbytes: storage.getattr("nbytes")?.unbind(),
                storage: storage.unbind(),
            })
        })
    }

    /// The address and the size of a storage.
    fn locate(&self, storage: &Bound<PyAny>) -> PyResult<(usize, usize)> {
        let py = storage.py();
        if !storage.get_type().is(&self.storage)
            || storage.getattr(intern!(py, "device"))?.ne(&self.cpu)?
        {
            return Err(PyTypeError::new_err("its data is not on the CPU"));
        }
        let start: usize = self.data_ptr.bind(py).call1((storage,))?.extract()?;
        let bytes: usize = self.nbytes.bind(py).call1((storage,))?.extract()?;
        Ok((start, if start == 0 { 0 } else { bytes }))
    }
}
