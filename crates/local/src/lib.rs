//! Carrying a TCP connection between two programs on one host through shared memory.
//!
//! The kernel's connection stays alive and is never frozen. So this needs no privilege, and closing,
//! resets and the death of either end are the kernel's business.
//!
//! | Module | Its one job |
//! |---|---|
//! | `meeting` | Finding the other end, proving who is who, and passing the memory |
//! | `channel` | The meeting's sockets, and closing what strangers send over them |
//! | `segment` | The sealed memory of one connection |
//! | `ring` | One direction's bytes, and their order with those that the kernel carries |
//! | `end` | One end's two rings, and giving unread bytes to its kernel socket |
//! | `tcp` | Asking that socket for its state and its counts |
//! | `replay` | Giving it the bytes that a dead peer has left in the ring |
//! | `doorbell` | Waking a reader that has stopped looking at its ring |
//!
//! # Invariants
//! - The peer may be another user, and may write anything to the memory at any time. Each word is read
//!   once and checked, and nothing here waits for the peer.
//! - Nothing is ever added to the stream, so a peer without Shunt sees nothing new.

mod channel;
mod doorbell;
mod end;
mod meeting;
mod replay;
mod ring;
mod segment;
mod tcp;

pub use doorbell::{Address, Doorbell};
pub use end::{End, Mishap, Strays};
pub use meeting::{Agreement, Greeting, Meeting, Peer, Refusal, meeting_place};
pub use ring::{CAPACITY, Reader, ReaderState, Unread, Writer};
pub use segment::{Segment, Side};
pub use tcp::{accepted, losses, make_room, reset_at_close};
