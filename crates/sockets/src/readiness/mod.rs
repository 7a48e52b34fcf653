//! Who is told when an adopted socket becomes ready: epoll sets, and sleeping threads.

mod list;
mod set;
mod sleep;
mod subscribers;

pub(crate) use self::list::Member;
pub use self::set::{EpollSet, SetHold};
pub(crate) use self::sleep::Sleepers;
pub use self::sleep::{SleepList, Waker, kernel_events, poll_now};
pub(crate) use self::subscribers::{Announced, Change, ReadyLists, Subscribers};

pub(crate) const READABLE: u32 = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
pub(crate) const WRITABLE: u32 = (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32;
pub(crate) const FAILED: u32 = (libc::EPOLLERR | libc::EPOLLHUP) as u32;
pub(crate) const SHUT_DOWN: u32 = libc::POLLRDHUP as u32;
/// The events of a UDP socket that has room to send.
pub(crate) const SENDABLE: u32 = WRITABLE | libc::EPOLLWRBAND as u32;
