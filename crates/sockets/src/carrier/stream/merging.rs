//! Taking a connection's consecutive segments from a ring as one.

use shunt_handover::Stream;
use shunt_ring::{Fate, Packet, Polled, Receiver, Ring};
use shunt_tcp::{Outcome, Run, Seq};

use super::{Connection, store};
use crate::RecvRequest;
use crate::carrier::Input;
use crate::socket::Socket;

/// Takes the frames that continue a run, and leaves the first that does not.
struct Merger<'a, 'call> {
    owner: u32,
    run: Run,
    /// Without a call to take them, the bytes go to the stream's ring, which is read from `read` on.
    request: Option<&'a mut RecvRequest<'call>>,
    stream: &'a mut Stream,
    read: Seq,
}

impl Receiver for Merger<'_, '_> {
    const TAKES_ALL: bool = false;

    #[inline(always)]
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) -> Fate {
        let is_ours = owner == self.owner && !packet.is_congested();
        let Some(payload) = self.run.payload_of(packet.transport).filter(|_| is_ours) else {
            return Fate::Leave;
        };
        if let Some(request) = &mut self.request {
            request.put(payload);
        } else if !store(self.stream, self.read, self.run.end(), payload) {
            return Fate::Leave;
        }
        self.run.extend(payload.len());
        Fate::Consume
    }
}

impl Connection {
    /// Takes up to `most` of the ring's next frames, while they only bring this connection more data.
    /// They go to `request` if nothing is ahead of them. Returns how many it took.
    #[inline(never)]
    pub(crate) fn take_run(
        &mut self,
        socket: &mut Socket,
        request: Option<&mut RecvRequest<'_>>,
        (ring, most): (&mut Ring, usize),
        input: &mut Input<'_>,
    ) -> usize {
        let request = request.filter(|it| self.unread() == 0 && it.plain_room().is_some());
        let room = request.as_ref().map(|it| it.pieces.remaining);
        let is_open = self.departure.is_none() && !self.is_cut_off;
        let Some(run) = self.engine.begin_run(room.unwrap_or(usize::MAX)).filter(|_| is_open)
        else {
            return 0;
        };
        let (owner, read) = (socket.id().0, self.engine.read_seq());
        let mut merger = Merger { owner, run, request, stream: &mut self.stream, read };
        while merger.run.segments() < most && ring.receive(&mut merger) == Polled::Taken {}
        let run = merger.run;
        if run.segments() != 0 {
            let len = self.engine.receive_run(input.now, &run);
            if room.is_some() {
                self.stream.publish_read(run.end());
                self.engine.consumed(len);
            }
            let outcome = Outcome { readable: true, ..Outcome::default() };
            let gained = self.absorb(socket.id(), outcome, input.timers);
            socket.notify(gained, input.ready);
        }
        run.segments()
    }
}
