//! Arranging for the watcher to look after a connection while the process is stopped.

use std::os::fd::AsRawFd;

use shunt_device::{Device, FlowKey};
use shunt_handover::{Heartbeat, Stream};

use crate::Host;
use crate::rings::RingSlot;

impl Host {
    /// Offers the watcher a stream that has just been frozen, and whose flow `port` steers.
    pub(crate) fn offer(&self, stream: &Stream, flow: &FlowKey, port: &mut RingSlot) {
        let watch = &self.state.lock().watch;
        let (Some(shared_arena), Some(watcher)) = (&watch.shared_arena, &watch.watcher) else {
            return;
        };
        let made =
            || Heartbeat::new(shared_arena).map(|heartbeat| self.heartbeat.install(heartbeat));
        let (id, device) = (port.keep_alive_id(), &*port.ring.device());
        let rules = device.rule_handles(flow).into_iter().filter_map(|(keep_alive, handle)| {
            let index = device
                .keep_alive_fds()
                .iter()
                .position(|it| it.as_raw_fd() == keep_alive.as_raw_fd());
            Some((index?, handle))
        });
        let offered = self
            .heartbeat()
            .map_or_else(made, Ok)
            .and_then(|it| watcher.offer(stream, it, id, rules));
        if let Err(error) = offered {
            tracing::debug!(%error, "nobody will answer this peer while the process is stopped");
        }
    }
}
