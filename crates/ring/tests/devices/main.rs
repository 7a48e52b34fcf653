//! The card devices from the `Device` trait down.

mod frames;
mod model;
mod recovery;
