//! Saves the socket options that rebuilding overwrites, and restores them afterwards.

use std::os::fd::BorrowedFd;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use shunt_sys::{Errno, Result, option};

use crate::kernel::{
    IP_LOCAL_PORT_RANGE, RECEIVE_BUFFER_LOCKED, SEND_BUFFER_LOCKED, SO_BUF_LOCK, TCP_DELACK_MAX_US,
    TCP_RTO_MIN_US,
};
use crate::record::Settings;
use crate::{BoolOption, Stream};

/// The value to which a disconnect resets `TCP_RTO_MIN_US` and `TCP_DELACK_MAX_US`.
const DEFAULT_TIMER_MICROS: i32 = 200_000;

impl BoolOption {
    pub(crate) const ALL: [Self; 4] =
        [Self::NoDelay, Self::Cork, Self::KeepAlive, Self::ReuseAddress];

    /// The variant for this socket option, if there is one.
    #[inline]
    pub fn of(level: i32, name: i32) -> Option<Self> {
        Self::ALL.into_iter().find(|flag| flag.option() == (level, name))
    }

    #[inline]
    fn option(self) -> (i32, i32) {
        match self {
            Self::NoDelay => (SOL_TCP, libc::TCP_NODELAY),
            Self::Cork => (SOL_TCP, libc::TCP_CORK),
            Self::KeepAlive => (SOL_SOCKET, libc::SO_KEEPALIVE),
            Self::ReuseAddress => (SOL_SOCKET, libc::SO_REUSEADDR),
        }
    }

    pub(crate) fn get(self, fd: BorrowedFd<'_>) -> Result<bool> {
        let (level, name) = self.option();
        Ok(option::get(fd, level, name)? != 0)
    }

    pub(crate) fn set(self, fd: BorrowedFd<'_>, on: bool) -> Result<()> {
        let (level, name) = self.option();
        option::set(fd, level, name, on.into())
    }
}

impl Settings {
    pub(crate) fn read(fd: BorrowedFd<'_>) -> Result<Self> {
        // An older kernel lacks some options, and an IPv4 socket lacks those of IPv6.
        let optional = |level, name| match option::get(fd, level, name) {
            Err(Errno::NOPROTOOPT | Errno::OPNOTSUPP) => Ok(0),
            value => value,
        };
        Ok(Self {
            send_buffer: option::get(fd, SOL_SOCKET, libc::SO_SNDBUF)?,
            receive_buffer: option::get(fd, SOL_SOCKET, libc::SO_RCVBUF)?,
            buffer_locks: option::get(fd, SOL_SOCKET, SO_BUF_LOCK)?,
            window_clamp: option::get(fd, SOL_TCP, libc::TCP_WINDOW_CLAMP)?,
            unsent_lowat: option::get(fd, SOL_TCP, libc::TCP_NOTSENT_LOWAT)?,
            rto_min_micros: optional(SOL_TCP, TCP_RTO_MIN_US)?,
            ack_delay_micros: optional(SOL_TCP, TCP_DELACK_MAX_US)?,
            port_range: optional(SOL_IP, IP_LOCAL_PORT_RANGE)?,
            binds_no_port: option::get(fd, SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT)?,
            ipv6_only: optional(SOL_IPV6, libc::IPV6_V6ONLY)?,
        })
    }

    pub(crate) fn apply_timers(&self, fd: BorrowedFd<'_>) {
        let timers =
            [(TCP_RTO_MIN_US, self.rto_min_micros), (TCP_DELACK_MAX_US, self.ack_delay_micros)];
        for (name, micros) in timers {
            if micros != 0 && micros != DEFAULT_TIMER_MICROS {
                // A route or a sysctl can give a value that the option does not accept.
                let _ = option::set(fd, SOL_TCP, name, micros);
            }
        }
    }
}

/// Raises the socket's buffer limits, so that everything in the stream fits.
pub(crate) fn lift_limits(fd: BorrowedFd<'_>) -> Result<()> {
    set_buffers(fd, i32::MAX, i32::MAX)?;
    option::set(fd, SOL_TCP, libc::TCP_NOTSENT_LOWAT, i32::MAX)
}

/// Undoes [`lift_limits`]. A buffer may then be overfull, which the kernel takes as full.
pub(crate) fn restore_limits(fd: BorrowedFd<'_>, stream: &Stream) -> Result<()> {
    let (saved, progress) = (stream.saved(), stream.progress());
    let Settings { mut send_buffer, mut receive_buffer, buffer_locks, mut window_clamp, .. } =
        saved.settings;
    if buffer_locks & SEND_BUFFER_LOCKED == 0 {
        send_buffer = send_buffer.max(saved.grown_send_buffer);
    }
    if buffer_locks & RECEIVE_BUFFER_LOCKED == 0 {
        receive_buffer = receive_buffer.max(saved.grown_receive_buffer);
        // The kernel never advertises more than its buffer holds, so this is true only if the
        // engine has grown the window.
        let promised = i32::try_from(progress.window_end - progress.read).unwrap_or(i32::MAX);
        if promised > receive_buffer {
            receive_buffer = promised.saturating_add(promised / 4);
        }
        if receive_buffer > saved.settings.receive_buffer {
            window_clamp = window_clamp.max(promised);
        }
    }
    set_buffers(fd, send_buffer, receive_buffer)?;
    option::set(fd, SOL_SOCKET, SO_BUF_LOCK, buffer_locks)?;
    option::set(fd, SOL_TCP, libc::TCP_NOTSENT_LOWAT, saved.settings.unsent_lowat)?;
    // Last, because setting the receive buffer moves the clamp.
    option::set(fd, SOL_TCP, libc::TCP_WINDOW_CLAMP, window_clamp.max(1))
}

/// Takes sizes as `getsockopt` reports them, which is twice what `setsockopt` is given.
fn set_buffers(fd: BorrowedFd<'_>, send: i32, receive: i32) -> Result<()> {
    let buffers = [
        (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF, send),
        (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF, receive),
    ];
    buffers.into_iter().try_for_each(|(forced, capped, size)| {
        match option::set(fd, SOL_SOCKET, forced, size / 2) {
            // Root of a user namespace may not force a size. `Limits` keeps the engine within the
            // cap.
            Err(Errno::PERM) => option::set(fd, SOL_SOCKET, capped, size / 2),
            set => set,
        }
    })
}
