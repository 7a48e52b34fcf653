//! One adopted connection's bytes and progress, in memory that outlives the program.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence};

use shunt_device::{FlowKey, Protocol};
use shunt_sys::Result;
use shunt_tcp::{Seq, Snapshot};

use crate::ByteRing;
use crate::arena::Block;
use crate::record::{Live, Phase, Record, Saved};
use crate::stamp_requests::{StampRequest, StampRequests};

/// An option that a frozen socket misreports, or that programs change too often for a system call.
/// While a socket is frozen, its [`Stream`] has the true value, and hand-back applies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BoolOption {
    /// `TCP_NODELAY`.
    NoDelay,
    /// `TCP_CORK`.
    Cork,
    /// `SO_KEEPALIVE`.
    KeepAlive,
    /// `SO_REUSEADDR`.
    ReuseAddress,
}

/// A connection's two rings and its record. Dropping it returns their memory to the shared arena.
///
/// Hand-back knows only what has been published here. The program may die between any two
/// instructions, so each value must be published at the right moment:
///
/// | Publisher | After | Before |
/// |---|---|---|
/// | [`written`](Self::publish_written) | the bytes are in the send ring | they are published as sent, or `send` returns |
/// | [`sent`](Self::publish_sent) | | a device is given them |
/// | [`acknowledged`](Self::publish_acknowledged) | the ACK is accepted | their place in the ring is reused |
/// | [`received`](Self::publish_received) | the bytes are in the receive ring, or published as read | they are acknowledged |
/// | [`window_end`](Self::publish_window_end) | | it is advertised |
/// | [`read`](Self::publish_read) | the program has the bytes | their place is reused, or `recv` returns |
///
/// Bytes that go straight to the program are thus published as read first, then as received.
#[derive(Debug)]
pub struct Stream {
    record: Block,
    send: ByteRing,
    receive: ByteRing,
    starved: bool,
    stamp_requests: Option<StampRequests>,
}

/// A consistent reading of what a stream has published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The oldest unacknowledged byte.
    pub acknowledged: Seq,
    /// The first byte never sent.
    pub sent: Seq,
    /// The next byte that the program will write.
    pub written: Seq,
    /// The peer's window from `acknowledged`, in bytes.
    pub peer_window: u32,
    /// The next byte that the program will read.
    pub read: Seq,
    /// The next byte expected from the peer.
    pub received: Seq,
    /// The first byte beyond the advertised window.
    pub window_end: Seq,
}

impl From<&Snapshot> for Progress {
    fn from(snapshot: &Snapshot) -> Self {
        Self {
            acknowledged: snapshot.snd_una,
            sent: snapshot.snd_nxt,
            written: snapshot.write_end,
            peer_window: snapshot.snd_wnd,
            read: snapshot.read_seq,
            received: snapshot.rcv_nxt,
            window_end: snapshot.rcv_wup + snapshot.rcv_wnd,
        }
    }
}

impl Progress {
    pub(crate) fn of(live: &Live) -> Self {
        let load = |word: &AtomicU32| Seq(word.load(Relaxed));
        let (packed, read) = (live.acknowledged.load(Relaxed), load(&live.read));
        let acknowledged = Seq(packed as u32);
        let received = load(&live.received).later(read);
        Self {
            acknowledged,
            sent: load(&live.sent).later(acknowledged),
            written: load(&live.written),
            peer_window: (packed >> 32) as u32,
            read,
            received,
            window_end: load(&live.window_end).later(received),
        }
    }

    /// Bytes written and not acknowledged.
    pub fn queued(&self) -> usize {
        (self.written - self.acknowledged) as usize
    }

    /// Bytes received and not read.
    pub fn unread(&self) -> usize {
        (self.received - self.read) as usize
    }
}

impl Stream {
    pub(crate) fn new(record: Block, send: ByteRing, receive: ByteRing) -> Self {
        // SAFETY: the block is a record's size, and nothing refers to it yet.
        unsafe { record.start().cast::<Record>().write_bytes(0, 1) };
        let stream = Self { record, send, receive, starved: false, stamp_requests: None };
        publish_wide(&stream.live().send_ring, stream.send.location());
        publish_wide(&stream.live().receive_ring, stream.receive.location());
        stream
    }

    /// Has the kernel make the stamps of the latest write, if it gets the connection before that is
    /// acknowledged.
    pub fn request_stamps(&mut self, request: StampRequest) {
        let larger = match &self.stamp_requests {
            None => Some(StampRequests::new(self.send.arena(), 0)),
            Some(requests) => requests.is_full().then(|| requests.doubled()),
        };
        match larger {
            Some(Ok(larger)) => self.set_stamp_requests(larger),
            Some(Err(_)) => return self.starved = true,
            None => {}
        }
        self.stamp_requests.iter_mut().for_each(|it| it.push(request));
    }

    /// Takes back the latest request, which ends at `end`.
    pub fn cancel_stamps(&mut self, end: Seq) {
        self.stamp_requests.iter_mut().for_each(|it| it.remove_newest(end));
    }

    /// The write of the oldest request, which ends at `end`, has had all its stamps.
    pub fn note_stamped(&mut self, end: Seq) {
        self.stamp_requests.iter_mut().for_each(|it| it.remove_oldest(end));
    }

    pub(crate) fn set_stamp_requests(&mut self, requests: StampRequests) {
        publish_wide(&self.live().stamp_ring, requests.ring().location());
        self.stamp_requests = Some(requests);
    }

    pub(crate) fn owed_stamps(&self) -> Vec<StampRequest> {
        self.stamp_requests.as_ref().map_or(Vec::new(), |it| it.owed(self.progress()))
    }

    /// The bytes from the oldest unacknowledged one on.
    #[inline]
    pub fn send_ring(&self) -> &ByteRing {
        &self.send
    }

    /// The send ring, to write to.
    #[inline]
    pub fn send_ring_mut(&mut self) -> &mut ByteRing {
        &mut self.send
    }

    /// The bytes from the first unread one on, those that came out of order included.
    #[inline]
    pub fn receive_ring(&self) -> &ByteRing {
        &self.receive
    }

    /// The receive ring, to write to.
    #[inline]
    pub fn receive_ring_mut(&mut self) -> &mut ByteRing {
        &mut self.receive
    }

    /// The program has written everything before `end`.
    #[inline]
    pub fn publish_written(&self, end: Seq) {
        publish(&self.live().written, end.0);
    }

    /// Nothing from `end` on has ever been sent. A retransmission does not lower it.
    #[inline]
    pub fn publish_sent(&self, end: Seq) {
        publish(&self.live().sent, end.0);
    }

    /// The peer has everything before `end`, and room for `window` bytes from there.
    #[inline]
    pub fn publish_acknowledged(&self, end: Seq, window: u32) {
        publish_wide(&self.live().acknowledged, u64::from(window) << 32 | u64::from(end.0));
    }

    /// Everything before `end` has arrived.
    #[inline]
    pub fn publish_received(&self, end: Seq) {
        publish(&self.live().received, end.0);
    }

    /// The peer may send everything before `end`.
    #[inline]
    pub fn publish_window_end(&self, end: Seq) {
        publish(&self.live().window_end, end.0);
    }

    /// The program has read everything before `end`.
    #[inline]
    pub fn publish_read(&self, end: Seq) {
        publish(&self.live().read, end.0);
    }

    /// Publishes every value, in a safe order.
    pub fn publish_all(&self, progress: &Progress) {
        self.publish_written(progress.written);
        self.publish_sent(progress.sent);
        self.publish_acknowledged(progress.acknowledged, progress.peer_window);
        self.publish_read(progress.read);
        self.publish_received(progress.received);
        self.publish_window_end(progress.window_end);
    }

    /// What has been published.
    pub fn progress(&self) -> Progress {
        Progress::of(self.live())
    }

    /// Makes the send ring hold `capacity` bytes from the published `acknowledged` on.
    #[cold]
    pub fn reserve_send(&mut self, capacity: usize) -> Result<()> {
        if capacity <= self.send.capacity() {
            return Ok(());
        }
        self.move_send_ring(capacity, self.send.capacity()).inspect_err(|_| self.starved = true)
    }

    /// Makes the receive ring hold `capacity` bytes from the published `read` on. Its content is
    /// kept, including out-of-order bytes.
    #[cold]
    pub fn reserve_receive(&mut self, capacity: usize) -> Result<()> {
        if capacity <= self.receive.capacity() {
            return Ok(());
        }
        self.move_receive_ring(capacity, self.receive.capacity())
            .inspect_err(|_| self.starved = true)
    }

    /// Whether a ring has failed to grow. The connection then slows down, or stalls if a segment is
    /// larger than the ring, so it should be handed back.
    pub fn is_starved(&self) -> bool {
        self.starved
    }

    /// What a device steers for its connection.
    pub(crate) fn flow(&self) -> FlowKey {
        let saved = self.saved();
        FlowKey::new(Protocol::Tcp, saved.local.address(), Some(saved.remote.address()))
    }

    /// Returns the send ring to its first size, if everything is acknowledged.
    #[cold]
    pub fn shrink_send(&mut self) -> Result<()> {
        if self.progress().queued() != 0 || self.send.capacity() == ByteRing::SMALLEST {
            return Ok(());
        }
        self.move_send_ring(ByteRing::SMALLEST, 0)
    }

    /// Returns the receive ring to its first size, if everything is read. Bytes held out of order
    /// are lost: ask only when there are none.
    #[cold]
    pub fn shrink_receive(&mut self) -> Result<()> {
        if self.progress().unread() != 0 || self.receive.capacity() == ByteRing::SMALLEST {
            return Ok(());
        }
        self.move_receive_ring(ByteRing::SMALLEST, 0)
    }

    /// For the engine's [`hold_timestamps_until`](shunt_tcp::Connection::hold_timestamps_until).
    pub fn timestamps_held_until(&self) -> u64 {
        self.saved().timestamps_held_until
    }

    /// The value that the program last gave an option.
    #[inline]
    pub fn bool_option(&self, flag: BoolOption) -> bool {
        self.saved().bool_options[flag as usize] != 0
    }

    /// Changes an option, which reaches the socket at hand-back.
    #[inline]
    pub fn set_bool_option(&mut self, flag: BoolOption, on: bool) {
        self.saved_mut().bool_options[flag as usize] = on.into();
    }

    /// What `TCP_MAXSEG` read before the freeze.
    pub fn max_segment(&self) -> u32 {
        self.saved().mss
    }

    /// Records the `SO_SNDBUF` and `SO_RCVBUF` that the engine has grown to. Hand-back gives them
    /// to the socket where the program has not fixed the size.
    pub fn set_grown_buffers(&mut self, send: u32, receive: u32) {
        let saved = self.saved_mut();
        saved.grown_send_buffer = send.try_into().unwrap_or(i32::MAX);
        saved.grown_receive_buffer = receive.try_into().unwrap_or(i32::MAX);
    }

    /// Records the largest window that the peer has offered, and its latest timestamp.
    pub fn set_peer_state(&mut self, largest_window: u32, timestamp: u32) {
        let saved = self.saved_mut();
        (saved.largest_peer_window, saved.peer_timestamp) = (largest_window, timestamp);
    }

    /// Records the interface that carries the connection. Hand-back falls back on its routes if the
    /// real one is gone.
    pub fn set_interface(&mut self, index: u32) {
        self.saved_mut().interface = index;
    }

    /// Records that its path has changed, so the peer's segments may come by another interface.
    pub fn note_moved(&mut self) {
        self.saved_mut().has_moved = 1;
    }

    /// Records a `shutdown`, which reaches the socket at hand-back.
    pub fn shut_down(&mut self, reading: bool, writing: bool) {
        let [read, write] = &mut self.saved_mut().shut_down;
        *read |= u8::from(reading);
        *write |= u8::from(writing);
    }

    /// Whether a `shutdown` waits for the hand-back.
    pub fn is_shut_down(&self) -> bool {
        self.saved().shut_down != [0; 2]
    }

    fn move_send_ring(&mut self, capacity: usize, kept: usize) -> Result<()> {
        let moved = self.send.resized(capacity, self.progress().acknowledged, kept)?;
        publish_wide(&self.live().send_ring, moved.location());
        self.send = moved;
        Ok(())
    }

    fn move_receive_ring(&mut self, capacity: usize, kept: usize) -> Result<()> {
        let moved = self.receive.resized(capacity, self.progress().read, kept)?;
        publish_wide(&self.live().receive_ring, moved.location());
        self.receive = moved;
        Ok(())
    }

    pub(crate) fn phase(&self) -> Phase {
        Phase::decode(self.live().phase.load(Relaxed)).unwrap_or(Phase::Idle)
    }

    pub(crate) fn enter(&self, phase: Phase) {
        publish(&self.live().phase, phase as u32);
    }

    /// Where its record lies in the shared arena's file.
    pub fn record_offset(&self) -> u64 {
        self.record.offset()
    }

    #[inline]
    fn record(&self) -> &Record {
        // SAFETY: the block is an aligned record of this stream's own, valid with any content.
        unsafe { self.record.start().cast().as_ref() }
    }

    #[inline]
    pub(crate) fn live(&self) -> &Live {
        &self.record().live
    }

    #[inline]
    pub(crate) fn saved(&self) -> &Saved {
        &self.record().saved
    }

    #[inline]
    pub(crate) fn saved_mut(&mut self) -> &mut Saved {
        // SAFETY: as in `record`, and the stream is borrowed exclusively.
        unsafe { &mut self.record.start().cast::<Record>().as_mut().saved }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.enter(Phase::Idle);
    }
}

/// Stores a value without letting the compiler reorder it. No CPU barrier is needed, because the
/// watcher reads after the program has died or stopped, when every store is visible.
#[inline]
fn publish(word: &AtomicU32, value: u32) {
    compiler_fence(SeqCst);
    word.store(value, Relaxed);
    compiler_fence(SeqCst);
}

#[inline]
fn publish_wide(word: &AtomicU64, value: u64) {
    compiler_fence(SeqCst);
    word.store(value, Relaxed);
    compiler_fence(SeqCst);
}
