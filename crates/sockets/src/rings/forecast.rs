//! How many unread datagrams a ring should have room for, before any flow has asked.
//!
//! A card's queue cannot grow, and moving to a deeper one disturbs every flow. So it had better start
//! deep enough.

use crate::{HashMap, SocketId};

/// All sizes are those of receive buffers, in bytes.
#[derive(Default)]
pub(crate) struct Forecast {
    /// Of the UDP sockets that have been adopted. Their sum would count those that only send.
    largest: usize,
    /// For each socket that has joined a group, an interface on which it has, and its size.
    members: HashMap<u32, (u32, usize)>,
}

impl Forecast {
    pub(crate) fn note_adopted(&mut self, bytes: usize) {
        self.largest = self.largest.max(bytes);
    }

    /// With `None`, the socket has no group any more.
    pub(crate) fn note_member(&mut self, id: SocketId, joined: Option<(u32, usize)>) {
        match joined {
            Some(joined) => _ = self.members.insert(id.0, joined),
            None => _ = self.members.remove(&id.0),
        }
    }

    pub(super) fn backlog_on(&self, interface: u32) -> usize {
        let members = self.members.values().filter(|it| it.0 == interface);
        self.largest.max(members.map(|it| it.1).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_members_on_an_interface_add_up_and_other_sockets_do_not() {
        let mut forecast = Forecast::default();
        [250, 250].into_iter().for_each(|bytes| forecast.note_adopted(bytes));
        for (id, interface) in [(0, 1), (1, 1), (1, 1), (2, 1), (3, 1), (4, 2)] {
            forecast.note_member(SocketId(id), Some((interface, 100)));
        }

        forecast.note_member(SocketId(0), None);

        assert_eq!([1, 2].map(|interface| forecast.backlog_on(interface)), [300, 250]);
    }
}
