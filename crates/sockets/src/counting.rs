//! Counting a socket's data calls, on either path.

use shunt_device::Protocol;
use shunt_sys::{Errno, Result};

use crate::socket::Socket;
use crate::{Direction, SocketId, Stack};

impl Socket {
    #[inline(always)]
    pub(crate) fn count_accelerated(&self, direction: Direction, result: Result<usize>) {
        let counters = &*self.counters;
        match (direction, result) {
            (Direction::Send, Ok(len)) => {
                counters.tx_packets.add(1);
                counters.tx_bytes.add(len as u64);
            }
            (Direction::Receive, Ok(len)) => {
                counters.rx_packets.add(1);
                counters.rx_bytes.add(len as u64);
            }
            (_, Err(error)) => self.count_failure(direction, error),
        }
    }

    pub(crate) fn count_kernel(&self, direction: Direction, result: Result<usize>, messages: u32) {
        let counters = &*self.counters;
        let (packets, bytes) = match direction {
            Direction::Send => (&counters.kernel_tx_packets, &counters.kernel_tx_bytes),
            Direction::Receive => (&counters.kernel_rx_packets, &counters.kernel_rx_bytes),
        };
        match result {
            Ok(_) if messages == 0 => {}
            // The end of a stream is no message.
            Ok(0) if self.transport.protocol == Protocol::Tcp => {}
            Ok(len) => {
                self.note_kernel_success(direction);
                packets.add(messages.into());
                bytes.add(len as u64);
            }
            Err(error) => {
                self.count_failure(direction, error);
                match (direction, error == Errno::AGAIN) {
                    (Direction::Send, true) => counters.kernel_tx_eagains.add(1),
                    (Direction::Send, false) => counters.kernel_tx_errors.add(1),
                    (Direction::Receive, true) => counters.kernel_rx_eagains.add(1),
                    (Direction::Receive, false) => counters.kernel_rx_errors.add(1),
                }
            }
        }
    }

    #[inline]
    fn count_failure(&self, direction: Direction, error: Errno) {
        let counters = &*self.counters;
        if error == Errno::AGAIN {
            self.note_would_block(direction);
        }
        match (direction, error == Errno::AGAIN) {
            (Direction::Send, true) => counters.tx_eagains.add(1),
            (Direction::Send, false) => counters.tx_errors.add(1),
            (Direction::Receive, true) => counters.rx_eagains.add(1),
            (Direction::Receive, false) => counters.rx_errors.add(1),
        }
    }
}

impl Stack {
    /// Counts a call that ended while it was waiting.
    pub fn count_accelerated(&self, id: SocketId, direction: Direction, result: Result<usize>) {
        self.sockets.get(id).inspect(|socket| socket.count_accelerated(direction, result));
    }

    /// Counts a blocked receive that has ended while spinning, or else is about to sleep.
    #[inline]
    pub fn count_poll(&self, id: SocketId, hit: bool) {
        if let Some(Socket { counters, .. }) = self.sockets.get(id) {
            if hit { &counters.poll_hits } else { &counters.poll_misses }.add(1);
        }
    }
}
