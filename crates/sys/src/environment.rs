//! Changing an environment variable while other threads may be reading the environment.

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

unsafe extern "C" {
    static environ: AtomicPtr<AtomicPtr<c_char>>;
}

/// Replaces the variable that `entry` (`NAME=value`) names, if it is set.
///
/// Even a library's constructor cannot call `setenv` safely, because an earlier constructor may have
/// started a thread. This stores one pointer and frees nothing, so a reader finds either value.
pub fn replace(entry: &'static CStr) {
    let Some(name) = entry.to_bytes().split_inclusive(|&byte| byte == b'=').next() else { return };
    // SAFETY: `environ` is null, or an array of C strings that ends with a null pointer.
    unsafe {
        let mut slot = environ.load(Acquire);
        while let Some(old) = slot.as_ref().map(|it| it.load(Acquire)).filter(|it| !it.is_null()) {
            if CStr::from_ptr(old).to_bytes().starts_with(name) {
                (*slot).store(entry.as_ptr().cast_mut(), Release);
            }
            slot = slot.add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::env::{var, vars_os};

    use super::*;

    #[test]
    fn a_variable_that_is_set_is_replaced_and_none_is_added() {
        let before: Vec<_> = vars_os().collect();
        let (name, _) = before.last().unwrap();
        let entry = format!("{}=replaced\0", name.display()).leak();

        replace(CStr::from_bytes_with_nul(entry.as_bytes()).unwrap());
        replace(c"SHUNT_NEVER_SET=added");

        assert_eq!(var(name).unwrap(), "replaced");
        assert_eq!(vars_os().count(), before.len());
    }
}
