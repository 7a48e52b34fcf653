//! The engine against a scripted peer, against itself over a bad link, and against noise.

mod acknowledging;
mod congestion;
mod link;
mod noise;
mod peer;
mod prediction;
mod receiving;
mod recovery;
mod sending;
mod timers;
mod transfers;
mod validation;
mod wire;
