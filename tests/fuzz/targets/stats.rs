//! [`shunt_fuzz::stats`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    shunt_fuzz::stats(bytes);
});
