//! The receive callback, which judges each message before the program can read it.
//!
//! A message is peeked at and shown to the callback outside Shunt, with no lock held. It is taken
//! from the socket only if the callback drops or holds it, so readiness and hand-back need not know.
//! One that is next on a card's ring is shown where it lies.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_DONTWAIT, MSG_PEEK, iovec, sockaddr_in6, socklen_t, timespec};
use shunt_interpose::data::data_call;
use shunt_interpose::enter::{errno, on_socket, set_errno, to_c};
use shunt_interpose::thread;
use shunt_interpose::wait::to_timespec;
use shunt_runtime::CancelState;
use shunt_sockets::{LONGEST_LOAN, Purpose, RecvRequest};
use shunt_sys::{Errno, Result};

use crate::answer;
use crate::lending::{Loan, Place, borrow, free, lend};
use crate::socket::with_state;

const PACKET_DROP: c_int = 0;
const PACKET_HOLD: c_int = 2;
/// The messages that one socket may have dropped or held before others get their turn.
const LONGEST_TURN: usize = 256;

pub(crate) type Callback =
    unsafe extern "C-unwind" fn(c_int, usize, *mut iovec, *mut Info, *mut c_void) -> c_int;

/// `vma_info_t`.
#[repr(C)]
pub(crate) struct Info {
    size: usize,
    packet_id: *mut u8,
    source: *mut sockaddr_in6,
    destination: *mut sockaddr_in6,
    len: usize,
    waiting_packets: u32,
    waiting_bytes: u32,
    hardware_time: timespec,
    system_time: timespec,
}

const _: () = assert!(size_of::<Info>() == 80);

/// A socket's callback, and how far it has come.
#[derive(Default)]
pub(crate) struct Filter {
    /// The callback, and the address of its argument.
    callback: Option<(Callback, usize)>,
    /// The thread that has the socket's [`Turn`].
    turn_holder: Option<usize>,
    /// How many of the next bytes of a stream, or datagrams, the callback has let through.
    approved: usize,
    /// An error that turned up during a readiness call, for the next receive to report.
    error: Option<Errno>,
}

impl Filter {
    pub(crate) fn has_callback(&self) -> bool {
        self.callback.is_some()
    }

    pub(crate) fn reset_after_fork(&mut self) {
        self.turn_holder = None;
    }
}

fn with_filter<T>(fd: c_int, work: impl FnOnce(&mut Filter, bool) -> T) -> Option<T> {
    with_state(fd, |state, is_stream| work(&mut state.filter, is_stream))
}

static EVER_REGISTERED: AtomicBool = AtomicBool::new(false);

/// Whether any socket has ever had a callback.
#[inline(always)]
pub fn has_callbacks() -> bool {
    EVER_REGISTERED.load(Relaxed)
}

/// Whether `fd` has a callback.
#[cold]
pub fn is_filtered(fd: c_int) -> bool {
    with_filter(fd, |state, _| state.callback.is_some()) == Some(true)
}

pub(crate) extern "C" fn register(
    fd: c_int,
    callback: Option<Callback>,
    context: *mut c_void,
) -> c_int {
    answer(with_filter(fd, |state, _| {
        EVER_REGISTERED.fetch_or(callback.is_some(), Relaxed);
        state.callback = callback.map(|callback| (callback, context.expose_provenance()));
        if callback.is_none() {
            state.approved = 0;
        }
        Ok(0)
    }))
}

/// What is next on a socket once the callback has seen it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    /// This many bytes of a stream, or one datagram, for the program.
    Approved(usize),
    Nothing,
    /// Perhaps more for the callback, after others have had their turn.
    More,
    /// The end of the stream, or anything else that is not the callback's concern.
    Unfiltered,
    Failed(Errno),
}

/// One thread's exclusive right to take messages from a socket.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    fd: c_int,
    is_stream: bool,
    /// The thread cannot be cancelled meanwhile, or the turn would never end.
    cancel_state: CancelState,
}

fn own_thread() -> usize {
    ptr::from_ref(thread::current()).addr()
}

impl Turn {
    /// Waits for any other thread's turn to end. Within this thread's own, there is nothing to read.
    pub(crate) fn take(fd: c_int) -> Result<Self, Next> {
        loop {
            let taken = with_filter(fd, |state, is_stream| match state.turn_holder {
                _ if state.callback.is_none() => Err(Next::Unfiltered),
                Some(holder) if holder == own_thread() => Err(Next::Nothing),
                Some(_) => Err(Next::More),
                None => {
                    state.turn_holder = Some(own_thread());
                    Ok(Self { fd, is_stream, cancel_state: CancelState::DISABLED.set() })
                }
            });
            match taken.unwrap_or(Err(Next::Unfiltered)) {
                Err(Next::More) => std::thread::yield_now(),
                taken => return taken,
            }
        }
    }

    /// Ends it. `error` is kept for the next receive.
    pub(crate) fn end(self, consumed: usize, error: Option<Errno>) {
        with_filter(self.fd, |state, _| {
            if state.turn_holder.take_if(|turn_holder| *turn_holder == own_thread()).is_some() {
                (state.approved, state.error) = (state.approved.saturating_sub(consumed), error);
            }
        });
        self.cancel_state.set();
    }

    /// Shows the callback what has arrived, until it lets something through.
    pub(crate) fn filter(self) -> Next {
        (0..LONGEST_TURN).find_map(|_| self.filter_one()).unwrap_or(Next::More)
    }

    /// `None` if the callback took a message.
    fn filter_one(self) -> Option<Next> {
        let Self { fd, is_stream, .. } = self;
        let state =
            with_filter(fd, |state, _| (state.error.take(), state.approved, state.callback));
        let (callback, context) = match state {
            Some((Some(error), ..)) => return Some(Next::Failed(error)),
            Some((_, approved @ 1.., _)) => return Some(Next::Approved(approved)),
            Some((.., Some(callback))) => callback,
            _ => return Some(Next::Unfiltered),
        };
        let mut source = Source::new();
        // SAFETY: the room is that long.
        let peeked = lend(fd, |room| unsafe {
            source.receive(fd, (room, LONGEST_LOAN), (MSG_PEEK | MSG_DONTWAIT, Purpose::Peek))
        });
        let loan @ Loan { start, len, .. } = match peeked.unwrap_or(Err(Errno::NOBUFS)) {
            Ok(Loan { start, len: 0, .. }) if is_stream => {
                free(fd, start);
                return Some(Next::Unfiltered);
            }
            Ok(lent) => lent,
            Err(Errno::AGAIN) => return Some(Next::Nothing),
            Err(error) => return Some(Next::Failed(error)),
        };
        if is_stream {
            source.take_peer_of(fd);
        }
        let context = ptr::with_exposed_provenance_mut(context);
        let verdict = self.show(callback, context, loan, source.address);
        let taken = matches!(verdict, PACKET_DROP | PACKET_HOLD);
        // The callback may have closed the socket, and its number may be another's by now.
        let still_open = with_filter(fd, |state, _| {
            let is_own = state.turn_holder == Some(own_thread());
            if is_own && !taken {
                state.approved = if is_stream { len } else { 1 };
            }
            is_own
        });
        if still_open != Some(true) {
            return Some(Next::Unfiltered);
        }
        let discarded = if taken { self.discard(loan) } else { Ok(()) };
        if verdict != PACKET_HOLD {
            free(fd, start);
        }
        match discarded {
            Ok(()) => (!taken).then_some(Next::Approved(if is_stream { len } else { 1 })),
            Err(error) => Some(Next::Failed(error)),
        }
    }

    fn show(
        self,
        callback: Callback,
        context: *mut c_void,
        Loan { start: loan, len, is_in_place }: Loan,
        mut source: sockaddr_in6,
    ) -> c_int {
        let details = on_socket(self.fd, |socket| socket.view()?.describe_next(len, is_in_place));
        let details = details.flatten().unwrap_or_default();
        // SAFETY: any bytes make an address.
        let mut destination =
            unsafe { details.destination.as_ptr().cast::<sockaddr_in6>().read_unaligned() };
        let mut vector = iovec { iov_base: loan.cast(), iov_len: len };
        let time = |nanos| to_timespec(std::time::Duration::from_nanos(nanos));
        let mut info = Info {
            size: size_of::<Info>(),
            packet_id: loan,
            source: &raw mut source,
            destination: &raw mut destination,
            len,
            waiting_packets: details.waiting.0 as u32,
            waiting_bytes: details.waiting.1 as u32,
            hardware_time: time(0),
            system_time: time(details.system_nanos),
        };
        // SAFETY: the program vouched for the callback, and every pointer outlives the call.
        unsafe { callback(self.fd, 1, &raw mut vector, &raw mut info, context) }
    }

    /// Takes the message that was peeked at. An error that comes first is reported after it.
    fn discard(self, Loan { start, len, is_in_place }: Loan) -> Result<()> {
        let len = if self.is_stream { len } else { 0 };
        let flags = libc::MSG_TRUNC | MSG_DONTWAIT;
        // With that flag a receive never borrows.
        let purpose = if is_in_place { Purpose::Discard } else { Purpose::Receive };
        // SAFETY: the loan is that long, and with `MSG_TRUNC` a stream writes nothing to it.
        let discard = || unsafe { Source::new().receive(self.fd, (start, len), (flags, purpose)) };
        discard().map(drop).inspect_err(|_| _ = discard())
    }

    /// Gives `request` up to `len` bytes of the stream. Returns how many, and how many it has now.
    fn copy_stream(
        self,
        request: &mut RecvRequest<'_>,
        len: usize,
        flags: c_int,
    ) -> Result<(usize, usize)> {
        let how = (flags & MSG_PEEK | MSG_DONTWAIT, Purpose::Receive);
        // SAFETY: no more is approved than fits the room.
        let receive = |room| unsafe { Source::new().receive(self.fd, (room, len), how) };
        let Loan { start: loan, len, .. } = lend(self.fd, receive).unwrap_or(Err(Errno::NOBUFS))?;
        // SAFETY: that many bytes have just been received there.
        let total = request.append(unsafe { std::slice::from_raw_parts(loan, len) });
        free(self.fd, loan);
        Ok((len, total))
    }
}

/// Room for a sender's address.
struct Source {
    address: sockaddr_in6,
    len: socklen_t,
}

impl Source {
    fn new() -> Self {
        // SAFETY: all zeros is a valid address.
        Self { address: unsafe { std::mem::zeroed() }, len: size_of::<sockaddr_in6>() as socklen_t }
    }

    /// `recvfrom`, without the callback.
    unsafe fn receive(
        &mut self,
        fd: c_int,
        room: (*mut u8, usize),
        how: (c_int, Purpose),
    ) -> Result<Place> {
        // SAFETY: the caller vouches for the room.
        unsafe { borrow(fd, room, how, ((&raw mut self.address).cast(), &raw mut self.len)) }
    }

    fn take_peer_of(&mut self, fd: c_int) {
        *self = Self::new();
        // SAFETY: the length is the address's.
        unsafe { libc::getpeername(fd, (&raw mut self.address).cast(), &raw mut self.len) };
    }
}

/// Serves a receive call once any socket has had a callback.
#[cold]
#[inline(never)]
pub fn receive_filtered(
    fd: c_int,
    request: &mut RecvRequest<'_>,
    kernel: &dyn Fn() -> isize,
) -> isize {
    let (saved_errno, mut moved) = (errno(), 0);
    let result = loop {
        let Some((flags, room)) = request.request() else { break None };
        let (turn, next) = match Turn::take(fd) {
            Ok(turn) => (Some(turn), turn.filter()),
            Err(Next::Nothing) => break Some(Err(Errno::AGAIN)),
            Err(next) => (None, next),
        };
        let consumes = usize::from(flags & MSG_PEEK == 0);
        match (turn, next) {
            (Some(turn), Next::Approved(_)) if !turn.is_stream => {
                set_errno(saved_errno);
                let result = data_call(fd, || *request, kernel);
                turn.end(if result < 0 { 0 } else { consumes }, None);
                return result;
            }
            (Some(turn), Next::Approved(approved)) => {
                let copied = turn.copy_stream(request, approved.min(room), flags);
                turn.end(consumes * copied.map_or(0, |(len, _)| len), None);
                let waits_for_all = flags & (libc::MSG_WAITALL | MSG_PEEK) == libc::MSG_WAITALL;
                match copied {
                    Ok((len @ 1.., total)) if len < room && waits_for_all => moved = total,
                    copied => break Some(copied.map(|(_, total)| total)),
                }
                continue;
            }
            (Some(turn), Next::Failed(error)) if moved != 0 => turn.end(0, Some(error)),
            (turn, _) => turn.into_iter().for_each(|turn| turn.end(0, None)),
        }
        match next {
            Next::Failed(error) => break Some(Err(error)),
            Next::Unfiltered => break (moved != 0).then_some(Ok(moved)),
            Next::More if flags & MSG_DONTWAIT != 0 => break Some(Err(Errno::AGAIN)),
            _ => {}
        }
        // This waits just as the program's call would.
        let mut source = Source::new();
        let how = (MSG_PEEK | flags & MSG_DONTWAIT, Purpose::Peek);
        // SAFETY: the buffer is one byte long.
        match unsafe { source.receive(fd, (&mut 0, 1), how) } {
            // No bytes and no sender mean that the socket is shut down.
            Ok(Place::Room(0)) if source.len == 0 => break Some(Ok(moved)),
            Ok(Place::Room(_)) => {}
            Ok(Place::Card(bytes)) => free(fd, bytes.as_ptr().cast()),
            Err(error) => break Some(Err(error)),
        }
    };
    set_errno(saved_errno);
    match result {
        Some(Err(_)) if moved != 0 => moved as isize,
        Some(result) => to_c(result),
        None => data_call(fd, || *request, kernel),
    }
}
