//! `cargo install` installs only executables. So when Cargo builds this package from its own git
//! checkout, the library is built too and goes inside the command, which unpacks it on first use.

use std::env::var_os;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name| var_os(name).ok_or(format!("Cargo did not set {name}"));
    let out = PathBuf::from(variable("OUT_DIR")?);
    let bundled = out.join("libshunt.so");
    let workspace = Path::new("../..");
    // Cargo marks the checkouts that it makes with this file.
    if !workspace.join(".cargo-ok").exists() {
        return Ok(std::fs::write(bundled, [])?);
    }
    let (target, release) = (variable("TARGET")?, variable("PROFILE")? == "release");
    let status = Command::new(variable("CARGO")?)
        .current_dir(workspace)
        .args(["build", "--package", "shunt-preload"])
        .args(release.then_some("--release"))
        .args(["--target".as_ref(), &*target, "--target-dir".as_ref(), out.as_os_str()])
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .env("CARGO_BUILD_BUILD_DIR", &out)
        .status()?;
    if !status.success() {
        return Err("building libshunt.so failed".into());
    }
    let profile = if release { "release" } else { "debug" };
    std::fs::copy(out.join(target).join(profile).join("libshunt.so"), bundled)?;
    Ok(())
}
