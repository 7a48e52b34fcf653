//! What `sendmmsg` and `recvmmsg` need beyond a call for each message.

use shunt_device::Protocol;
use shunt_sys::{Errno, option};

use crate::{Direction, Progress, RecvRequest, SendRequest, SocketId, Stack, Transfer};

impl Stack {
    /// Sends from the front of a batch, under one doorbell, until a message would block or needs
    /// the kernel. Stores each one's length, and returns how many went.
    pub fn send_batch<'a>(
        &mut self,
        id: SocketId,
        messages: impl Iterator<Item = (SendRequest<'a>, &'a mut u32)>,
    ) -> usize {
        let mut sent = 0;
        for (mut request, length) in messages {
            let Progress::Done(Ok(len)) = self.queue_datagram(id, &mut request) else {
                break;
            };
            *length = len as u32;
            sent += 1;
        }
        self.ports.iter_mut().flatten().for_each(|port| port.ring.flush());
        sent
    }

    /// Receives a later message of a batch from the kernel. It must not block there, where it would
    /// use up an error that is the next call's to report.
    #[cold]
    pub(crate) fn continue_batch(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
    ) -> Progress {
        let Some(socket) = self.sockets.get_mut(id) else { return Progress::Kernel };
        socket.read_blocking();
        if socket.transport.protocol == Protocol::Tcp {
            let low_water = option::get(socket.fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT);
            request.set_goal(low_water.map_or(1, |bytes| bytes as usize));
        }
        if socket.nonblocking {
            request.flags |= libc::MSG_DONTWAIT;
        }
        let result = match (request.attempt_on_kernel(self, id), request.transferred()) {
            (Some(result), _) => return Progress::Done(result),
            (None, _) if !request.has(libc::MSG_DONTWAIT) => return Progress::Blocked,
            (None, 0) => Err(Errno::AGAIN),
            (None, moved) => Ok(moved),
        };
        if let Some(socket) = self.sockets.get(id) {
            socket.count_kernel(Direction::Receive, result, request.is_traffic().into());
        }
        Progress::Done(result)
    }
}
