//! The part of rdma-core's C interface that Shunt uses, under its C names.
//!
//! A field whose name starts with `_` stands for C fields that Shunt does not use, and `_rest` ends
//! a struct that only rdma-core allocates. Tests check all else against the installed headers.

#![allow(non_camel_case_types, missing_docs, reason = "the names and manual pages are C's")]

/// Declares C structs and constants, and lists them for the tests. `as` gives a field's C path.
macro_rules! c_interface {
    (
        $(struct $name:ident { $($field:ident $(as $path:literal)?: $type:ty),* $(,)? })*
        $(const $constant:ident: $constant_type:ty = $value:expr;)*
    ) => {
        $(
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        $(pub const $constant: $constant_type = $value;)*

        /// C expressions, each with the value that it must have.
        #[cfg(test)]
        pub(super) fn claims() -> Vec<(String, u64)> {
            let mut claims = vec![$((stringify!($constant).to_owned(), $constant as u64)),*];
            $(
                let name = stringify!($name);
                $(
                    let path = [$($path,)? stringify!($field)][0];
                    if !path.starts_with('_') {
                        let offset = std::mem::offset_of!($name, $field) as u64;
                        claims.push((format!("offsetof(struct {name}, {path})"), offset));
                        let size = size_of::<$type>() as u64;
                        claims.push((format!("sizeof(((struct {name} *)0)->{path})"), size));
                    }
                )*
                if ![$(stringify!($field)),*].contains(&"_rest") {
                    claims.push((format!("sizeof(struct {name})"), size_of::<$name>() as u64));
                }
            )*
            claims
        }
    };
}

mod device;
mod flow;
mod manager;
mod mlx5dv;
mod queue;
#[cfg(test)]
mod tests;

pub use device::*;
pub use flow::*;
pub use manager::*;
pub use mlx5dv::*;
pub use queue::*;
