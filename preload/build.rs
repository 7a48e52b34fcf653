//! Linker settings for the library.

fn main() {
    // The library doubles as the watcher program, so it needs no other file beside it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--entry=shunt_watcher_entry");
    // Its threads, signal trampolines and fork handlers must outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
