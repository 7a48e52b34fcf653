//! [`shunt_fuzz::meeting`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    shunt_fuzz::meeting(bytes);
});
