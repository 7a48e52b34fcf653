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
/// It stores a copy, because programs such as Redis write to their environment's strings.
pub fn replace(entry: &CStr) {
    let Some(name) = entry.to_bytes().split_inclusive(|&byte| byte == b'=').next() else { return };
    // SAFETY: `environ` is null, or an array of C strings that ends with a null pointer.
    unsafe {
        let mut slot = environ.load(Acquire);
        while let Some(old) = slot.as_ref().map(|it| it.load(Acquire)).filter(|it| !it.is_null()) {
            if CStr::from_ptr(old).to_bytes().starts_with(name) {
                (*slot).store(entry.to_owned().into_raw(), Release);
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
        let (name, _) = before.iter().rfind(|(name, _)| name != "CARGO_PKG_NAME").unwrap();
        let entry = format!("{}=replaced\0", name.display()).leak();

        replace(CStr::from_bytes_with_nul(entry.as_bytes()).unwrap());
        replace(c"SHUNT_NEVER_SET=added");

        assert_eq!(var(name).unwrap(), "replaced");
        assert_eq!(vars_os().count(), before.len());
    }

    #[test]
    fn the_new_string_is_writable() {
        assert!(var("CARGO_PKG_NAME").is_ok(), "Cargo sets it for tests");
        replace(c"CARGO_PKG_NAME=old");

        // SAFETY: the variable is set, and no other test uses it.
        unsafe { libc::getenv(c"CARGO_PKG_NAME".as_ptr()).write(b'c' as c_char) };

        assert_eq!(var("CARGO_PKG_NAME").unwrap(), "cld");
    }
}
