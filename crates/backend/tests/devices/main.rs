//! The card devices from the `Device` trait down.

mod cards;
mod choice;
mod depth;
mod frames;
mod groups;
mod host;
mod links;
mod model;
mod offloads;
mod recovery;
mod spread;
