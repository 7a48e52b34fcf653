//! The model, driven byte by byte as a card would be.

mod cable;
mod completions;
mod datagram;
mod driver;
mod frames;
mod interface;
mod receive;
mod refusals;
mod reliable;
mod send;
