//! Turns the attributes of a Python object into the struct that a kernel takes.
//!
//! That takes two structs. A kernel's struct only borrows its arrays, so another must own them for
//! the length of the call. [`by_name!`] defines the owner, and [`Lend`] makes the kernel's struct.

use pyo3::prelude::*;
use pyo3::types::PyString;
use vortex_core::array::{Output, View};
use vortex_core::ops::common::SequenceMasks;

use crate::array::{Array, Booleans, Integers};

/// Borrows an argument in the form `T` that a kernel takes. The field that receives the result
/// decides `T`, and so whether an [`Array`] is lent for reading or for writing.
pub trait Lend<'a, T> {
    fn lend(&'a self) -> PyResult<T>;
}

macro_rules! lends {
    ($($owner:ty => $lent:ty, |$it:ident| $result:expr;)*) => {$(
        impl<'a> Lend<'a, $lent> for $owner {
            fn lend(&'a self) -> PyResult<$lent> {
                let $it = self;
                $result
            }
        }
    )*};
}

lends! {
    Array => View<'a>, |array| Ok(array.view());
    Array => Output<'a>, |array| array.output();
    Booleans => &'a [u8], |booleans| Ok(&booleans.0);
    Integers => &'a [i64], |integers| Ok(&integers.0);
    bool => bool, |value| Ok(*value);
    f64 => f64, |value| Ok(*value);
    usize => usize, |value| Ok(*value);
    (f64, f64) => (f64, f64), |value| Ok(*value);
}

impl<'a, T, Owner: Lend<'a, T>> Lend<'a, Option<T>> for Option<Owner> {
    fn lend(&'a self) -> PyResult<Option<T>> {
        self.as_ref().map(Owner::lend).transpose()
    }
}

/// Defines a struct that is extracted from a Python object's attributes. Unlike PyO3's derive, it
/// keeps an error's type and message, and adds the attribute's name.
///
/// ```text
/// struct Inputs for Scan {     // Lends a `Scan`, field by field. `for Scan` may be left out.
///     u: Array,                // From the attribute `u`.
///     a as "A": Array,         // From the attribute `A`.
///     ..masks: Masks,          // From several attributes of the same object.
/// } with { a_is_log: false }   // Fields of `Scan` that Python does not give.
/// ```
macro_rules! by_name {
    (
        $(#[$doc:meta])*
        struct $name:ident {
            $($field:ident $(as $attribute:literal)?: $kind:ty,)*
            $(..$nested:ident: $nested_kind:ty,)?
        }
    ) => {
        $(#[$doc])*
        pub struct $name { $($field: $kind,)* $($nested: $nested_kind,)? }

        impl<'py> FromPyObject<'_, 'py> for $name {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
                Ok($name {
                    $($field: $crate::ops::arguments::attribute(
                        &object,
                        pyo3::intern!(object.py(), [$($attribute,)? stringify!($field)][0]),
                    )?,)*
                    $($nested: object.extract()?,)?
                })
            }
        }
    };
    (
        $(#[$doc:meta])*
        struct $name:ident for $lent:ident {
            $($field:ident $(as $attribute:literal)?: $kind:ty,)*
            $(..$nested:ident: $nested_kind:ty,)?
        }
        $(with { $($fixed:ident: $value:expr),* })?
    ) => {
        by_name! {
            $(#[$doc])*
            struct $name { $($field $(as $attribute)?: $kind,)* $(..$nested: $nested_kind,)? }
        }

        impl<'a> Lend<'a, $lent<'a>> for $name {
            fn lend(&'a self) -> PyResult<$lent<'a>> {
                Ok($lent {
                    $($field: self.$field.lend()?,)*
                    $($nested: self.$nested.lend()?,)?
                    $($($fixed: $value,)*)?
                })
            }
        }
    };
}
pub(super) use by_name;

pub fn attribute<'py, T>(object: &Bound<'py, PyAny>, name: &Bound<'py, PyString>) -> PyResult<T>
where
    T: for<'a> FromPyObject<'a, 'py, Error = PyErr>,
{
    object.getattr(name)?.extract().map_err(|error: PyErr| {
        let py = object.py();
        PyErr::from_type(error.get_type(py), format!("{name} cannot be read: {}", error.value(py)))
    })
}

by_name! {
    struct Masks for SequenceMasks {
        reset: Option<Booleans>,
        mask: Option<Booleans>,
    }
}
