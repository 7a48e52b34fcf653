//! Shunt's settings: one typed table, the libvma variables that map onto it, and the rules file.
//!
//! [`Settings::parse`] is a pure function of the environment. It never fails: a wrong value leaves
//! the default in place and comes back as a [`Warning`]. Only [`Rules::load`] touches a file.

#![forbid(unsafe_code)]

mod libvma;
mod misspelling;
mod parse;
mod parsed;
mod rules;
mod syntax;
mod table;
mod values;

pub use libvma::{
    Effect, FullRing, LibvmaVariable, StampClock, VMA_OPTIONS, VmaOption, VmaOptions,
    libvma_variables,
};
pub use parsed::{AppliedOption, Ignored, Parsed, Source, Warning};
pub use rules::{Role, Rules, RulesError, SyntaxError, Verdict};
pub use syntax::assignment;
pub use table::{DEFINITIONS, Definition, Settings};
pub use values::{
    Adopt, Congestion, DeviceChoice, LogLevel, PathTemplate, Profile, RingPolicy, Spin,
};
