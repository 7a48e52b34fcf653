//! A call's arguments: vectors, addresses and control messages. All `unsafe` over the program's
//! memory is here.

mod address;
mod batch;
mod cmsg;
mod cursor;
mod file;
mod on_kernel;
mod owned;
mod receive;
mod send;

pub use self::address::Addressee;
pub(crate) use self::address::{Name, Spelling, local_of, peer_of, scope_of, unmapped};
pub use self::batch::Batch;
pub(crate) use self::cmsg::{ControlPattern, Controls, control_messages};
pub(crate) use self::cursor::IovCursor;
pub use self::cursor::{ANY_COUNT, WITH_CONTROLS};
pub use self::file::FileRange;
pub(crate) use self::owned::OwnedMessage;
pub use self::receive::RecvRequest;
pub use self::send::{MSG_DUMMY, SendRequest};
