//! What is counted. Each record lists its numbers once, for the layout and for every report.

use std::collections::HashMap;
use std::fmt::Write;

use zerocopy::{FromBytes, IntoBytes};

use crate::cell::{Address, Counter, ReasonCell, Text};
use crate::detour::Detour;
use crate::host_rules::HostRules;

/// How a number behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It only grows.
    Total,
    /// It describes the present.
    Gauge,
}

/// One number in a record of type `R`.
#[derive(Debug)]
pub struct Field<R> {
    /// Its name in reports.
    pub name: &'static str,
    /// What it counts.
    pub help: &'static str,
    /// How it behaves.
    pub kind: Kind,
    /// Finds it in a record.
    pub of: fn(&R) -> &Counter,
}

/// A fixed-size record of atomic cells, for which all zeroes is the empty value.
pub trait Record: FromBytes + IntoBytes + Sync + Sized + 'static {
    /// Its numbers.
    const FIELDS: &[Field<Self>];

    /// Distinguishes this record from earlier ones in the same slot. It is 0 in a free slot.
    fn serial(&self) -> &Counter;

    /// One with nothing counted, in the caller's own memory.
    fn empty() -> Self {
        Self::new_zeroed()
    }

    /// The numbers that only grow.
    fn totals() -> impl Iterator<Item = &'static Field<Self>> {
        Self::FIELDS.iter().filter(|field| field.kind == Kind::Total)
    }

    /// Adds `other`'s totals to this record's.
    fn add_totals(&self, other: &Self);

    /// Subtracts `earlier` from every total, leaving the growth since then.
    fn subtract_totals(&self, earlier: &Self) {
        for Field { of, .. } in Self::totals() {
            of(self).set(of(self).get().saturating_sub(of(earlier).get()));
        }
    }

    /// Subtracts from each of `records` the one of `earlier` that has the same serial number.
    fn subtract_each(records: &[Self], earlier: &[Self]) {
        let earlier: HashMap<_, _> = earlier.iter().map(|it| (it.serial().get(), it)).collect();
        for record in records {
            earlier.get(&record.serial().get()).inspect(|it| record.subtract_totals(it));
        }
    }
}

macro_rules! record {
    (
        $(#[$doc:meta])* $name:ident {
            $($(#[$label_doc:meta])* $label:ident: $type:ty,)*
        } numbers {
            $(#[doc = $help:literal] $number:ident: $kind:ident,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, FromBytes, IntoBytes)]
        #[repr(C)]
        pub struct $name {
            $(#[doc = $help] pub $number: Counter,)*
            $($(#[$label_doc])* pub $label: $type,)*
            serial: Counter,
        }

        impl Record for $name {
            const FIELDS: &[Field<Self>] = &[$(Field {
                name: stringify!($number),
                help: $help.trim_ascii_start(),
                kind: Kind::$kind,
                of: |record| &record.$number,
            },)*];

            fn serial(&self) -> &Counter {
                &self.serial
            }

            // Every `close` runs this, so it makes no call through `FIELDS`.
            #[allow(unused_variables, reason = "a record may have no numbers")]
            fn add_totals(&self, other: &Self) {
                $(if Kind::$kind == Kind::Total {
                    self.$number.add(other.$number.get());
                })*
            }
        }
    };
}

record! {
    /// The process as a whole. Any thread may write it, so count with [`Counter::add_shared`].
    Process {
        /// The program's name.
        program: Text<64>,
        /// One line on why no device is in use; empty when there is nothing to say.
        status: Text<512>,
        /// One more than the number of the log level that a reader asks for; 0 if none has.
        log_level: Counter,
        /// One more than the log detail level that a reader asks for; 0 if none has.
        log_details: Counter,
        /// One more than the most sockets that reports list; 0 for all.
        listed_sockets: Counter,
        /// The host's rules that have lately kept sockets on the kernel.
        host_rules: HostRules,
    } numbers {
        /// Waits that ended while they were spinning.
        spin_hits: Total,
        /// Times that a wait went to sleep.
        sleeps: Total,
        /// Waits that ran out of time.
        timeouts: Total,
        /// Times that a ring woke a sleeping thread.
        interrupts: Total,
        /// The longest that Shunt has held up a thread of the program's, in microseconds.
        longest_pause_us: Gauge,
    }
}

record! {
    /// The calls of `poll`, of `select`, or on one epoll set, that involve a TCP or UDP socket.
    /// Threads that share one may lose a count.
    Multiplexer {} numbers {
        /// Calls.
        calls: Total,
        /// Descriptors reported ready.
        ready: Total,
        /// Those of the ready descriptors that the kernel reported.
        kernel_ready: Total,
        /// Calls that found something only after a sleep.
        wake_ups: Total,
        /// Calls that found nothing.
        timeouts: Total,
        /// Calls that failed or were interrupted.
        errors: Total,
        /// Time spent spinning, in microseconds.
        spin_us: Total,
    }
}

/// Which call a [`Multiplexer`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// `poll` and `ppoll`.
    Poll,
    /// `select` and `pselect`.
    Select,
    /// A wait on the epoll set with this descriptor.
    Epoll(u32),
}

impl Multiplexer {
    /// Counts a call that has reported `ready` descriptors, or with `None` has failed.
    #[inline(always)]
    pub fn count(&self, call: Call, ready: Option<usize>) {
        self.serial.set(match call {
            Call::Poll => 1,
            Call::Select => 2,
            Call::Epoll(fd) => 3 + u64::from(fd),
        });
        self.calls.add(1);
        match ready {
            Some(0) => self.timeouts.add(1),
            Some(count) => self.ready.add(count as u64),
            None => self.errors.add(1),
        }
    }

    /// Resets the record, when its epoll set is closed.
    pub fn clear(&self) {
        self.serial.set(0);
        Self::FIELDS.iter().for_each(|field| (field.of)(self).set(0));
    }

    /// The call's name, and the descriptor of an epoll set.
    pub fn name(&self) -> (&'static str, Option<u64>) {
        match self.serial.get() {
            0 | 1 => ("poll", None),
            2 => ("select", None),
            serial => ("epoll", Some(serial - 3)),
        }
    }

    /// Calls that found something without a sleep, and those that slept or found nothing.
    pub fn hits_and_misses(&self) -> (u64, u64) {
        let misses = self.wake_ups.get().saturating_add(self.timeouts.get());
        (self.calls.get().saturating_sub(misses).saturating_sub(self.errors.get()), misses)
    }
}

record! {
    /// One TCP or UDP socket.
    Socket {
        /// One of its descriptors.
        fd: Counter,
        /// The kernel socket's inode, as `ss -e` shows it.
        inode: Counter,
        /// Its IP protocol number.
        protocol: Counter,
        /// Its own address.
        local: Address,
        /// Its peer's address.
        remote: Address,
        /// The interface that it is, or was last, accelerated on.
        interface: Text<16>,
        /// Why it is on the kernel; none while it is accelerated.
        reason: ReasonCell,
        /// Why it was last handed back.
        last_hand_back: ReasonCell,
        /// The number, in [`Process::host_rules`], of the rule that keeps some of its traffic on the
        /// kernel; 0 if none does.
        host_rule: Counter,
        /// Why its sends go through the kernel.
        tx_detour: Detour,
        /// Why its receives do.
        rx_detour: Detour,
    } numbers {
        /// Datagrams or TCP send calls on the accelerated path.
        tx_packets: Total,
        /// Payload bytes sent on the accelerated path.
        tx_bytes: Total,
        /// Datagrams or TCP receive calls on the accelerated path.
        rx_packets: Total,
        /// Payload bytes received on the accelerated path.
        rx_bytes: Total,
        /// Datagrams or TCP send calls through the kernel.
        kernel_tx_packets: Total,
        /// Payload bytes sent through the kernel.
        kernel_tx_bytes: Total,
        /// Datagrams or TCP receive calls through the kernel.
        kernel_rx_packets: Total,
        /// Payload bytes received through the kernel.
        kernel_rx_bytes: Total,
        /// Sends that returned EAGAIN.
        tx_eagains: Total,
        /// Receives that returned EAGAIN.
        rx_eagains: Total,
        /// Sends that failed otherwise.
        tx_errors: Total,
        /// Receives that failed otherwise.
        rx_errors: Total,
        /// Datagrams dropped because the receive buffer was full.
        drops_buffer_full: Total,
        /// Datagrams dropped by a multicast source filter or the receive callback.
        drops_filtered: Total,
        /// TCP segments dropped: malformed, outside the window, repeated or otherwise unacceptable.
        drops_refused: Total,
        /// TCP segments sent again.
        retransmissions: Total,
        /// Times that Shunt took a socket from the kernel.
        adoptions: Total,
        /// Times that Shunt gave a socket back to the kernel.
        hand_backs: Total,
        /// Sends that only warmed the path.
        dummy_sends: Total,
        /// Blocked receives that ended while they were spinning.
        poll_hits: Total,
        /// Blocked receives that went to sleep.
        poll_misses: Total,
        /// Bytes that the program has yet to read.
        rx_queue_bytes: Gauge,
        /// The most bytes that have waited to be read.
        rx_queue_max_bytes: Gauge,
        /// Datagrams that the program has yet to read.
        rx_queue_packets: Gauge,
        /// The most datagrams that have waited to be read.
        rx_queue_max_packets: Gauge,
        /// Zero-copy buffers that the program has been lent and has not freed.
        zero_copy_buffers: Gauge,
        /// Bytes unsent or unacknowledged.
        tx_queue_bytes: Gauge,
        /// The smoothed round-trip time in microseconds.
        rtt_us: Gauge,
        /// The congestion window in bytes.
        cwnd_bytes: Gauge,
        /// Those of tx_eagains that the kernel returned.
        kernel_tx_eagains: Total,
        /// Those of rx_eagains that the kernel returned.
        kernel_rx_eagains: Total,
        /// Those of tx_errors that the kernel returned.
        kernel_tx_errors: Total,
        /// Those of rx_errors that the kernel returned.
        kernel_rx_errors: Total,
        /// Payload bytes dropped because the receive buffer was full.
        rx_dropped_bytes: Total,
        /// Datagrams dropped because the ring's send queue was full.
        drops_send_full: Total,
        /// Frames that a ring had no room for while it had a flow of the socket's. They may be others'.
        drops_ring_full: Total,
        /// Times that a socket left its ring for that of the thread that waits for it.
        migrations: Total,
        /// The size of the receive buffer.
        rx_queue_limit_bytes: Gauge,
        /// 1 if it had O_NONBLOCK when it was last accelerated.
        nonblocking: Gauge,
        /// The thread that last adopted it.
        thread: Gauge,
        /// Messages that were lent where the card put them.
        zero_copy_receives: Total,
    }
}

impl Socket {
    /// Whether Shunt has adopted it. A [`Detour`] can still take one direction through the kernel.
    pub fn accelerated(&self) -> bool {
        self.reason.is_none()
    }

    /// Zeroes the queue gauges, once Shunt no longer holds any of the socket's data.
    pub fn clear_queues(&self) {
        for gauge in [&self.rx_queue_bytes, &self.rx_queue_packets, &self.tx_queue_bytes] {
            gauge.set(0);
        }
    }

    /// `tcp` or `udp`.
    pub fn protocol_name(&self) -> &'static str {
        match self.protocol.get() {
            6 => "tcp",
            17 => "udp",
            _ => "other",
        }
    }

    /// Everything about the socket, as `name=value` pairs on one line.
    pub fn summary(&self) -> String {
        let mut line = format!("fd={} protocol={}", self.fd.get(), self.protocol_name());
        for (name, address) in [("local", &self.local), ("remote", &self.remote)] {
            if let Some(address) = address.get() {
                let _ = write!(line, " {name}={address}");
            }
        }
        for (name, reason) in [("reason", &self.reason), ("last_hand_back", &self.last_hand_back)] {
            if let Some(reason) = reason.get() {
                let _ = write!(line, " {name}={}", reason.name());
            }
        }
        for field in Self::FIELDS {
            let _ = write!(line, " {}={}", field.name, (field.of)(self).get());
        }
        line
    }
}

record! {
    /// One ring: a device's queues and their buffer pool.
    Ring {
        /// The interface's name.
        interface: Text<16>,
        /// The device's name, such as `mlx5`.
        device: Text<16>,
        /// Why it is `packet` and not the device that was wanted; empty if it is that one.
        fallback: Text<256>,
    } numbers {
        /// Frames sent.
        tx_packets: Total,
        /// Bytes sent, with headers.
        tx_bytes: Total,
        /// Frames received.
        rx_packets: Total,
        /// Bytes received, with headers.
        rx_bytes: Total,
        /// Send descriptors (WQEs) posted.
        send_wqes: Total,
        /// Send completions read.
        send_completions: Total,
        /// Receive completions read.
        receive_completions: Total,
        /// Completions that reported an error.
        error_completions: Total,
        /// Doorbells rung.
        doorbells: Total,
        /// Sends refused for want of a slot or a buffer.
        send_full: Total,
        /// Frames lost for want of a receive buffer.
        receive_drops: Total,
        /// Frames dropped for a broken header.
        drops_malformed: Total,
        /// Frames dropped for a wrong checksum.
        drops_checksum: Total,
        /// Frames dropped for an impossible source address.
        drops_martian: Total,
        /// Frames that no socket wanted.
        drops_no_socket: Total,
        /// Buffers that hold no frame and are not posted for one.
        free_buffers: Gauge,
        /// All of the ring's buffers.
        total_buffers: Gauge,
        /// TCP segments sent again.
        retransmissions: Total,
        /// Times that it was armed for a sleep.
        interrupt_requests: Total,
        /// Times that it woke a sleeping thread.
        interrupts: Total,
        /// The most frames that the service thread has drained at once.
        drained_max_packets: Gauge,
        /// Flows whose rules the device has yet to make or remove.
        pending_rules: Gauge,
    }
}

record! {
    /// One socket's membership of a multicast group.
    Group {
        /// The group, and the port that the socket is bound to.
        address: Address,
        /// The interface's name.
        interface: Text<16>,
        /// The socket's descriptor.
        fd: Counter,
    } numbers {}
}
