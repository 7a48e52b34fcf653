//! A minimal socket layer that can adopt one connection: a device, the engine and this crate.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use shunt_device::{
    Commands, Delivery, Device, Doorbell, ETHERNET_HEADER_LEN, FlowKey, Frame, Protocol,
};
use shunt_handover::{Handover, Origin, Refusal, SharedArena, SocketInfo, Stream, Watcher};
use shunt_netdev::{Config, PacketDevice};
use shunt_netns::{FAR_MAC, NEAR_MAC, TIMEOUT, wait_until};
use shunt_sys::Clock;
use shunt_tcp::{Connection, HandBack, Outgoing, Segment};

use crate::network::IFINDEX;
use crate::traffic::Dice;

pub(crate) struct Adopter {
    pub(crate) device: PacketDevice,
    pub(crate) handover: Handover,
    pub(crate) shared_arena: SharedArena,
    pub(crate) watcher: Option<Watcher>,
    pub(crate) origin: Origin,
    /// The share of arriving frames to lose.
    pub(crate) loss_percent: usize,
    dice: Dice,
}

pub(crate) struct Adoption<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    pub(crate) socket_info: SocketInfo,
    pub(crate) stream: Stream,
    pub(crate) engine: Connection,
    pub(crate) ending: Option<HandBack>,
}

impl Adopter {
    pub(crate) fn new() -> Self {
        let config = Config { receive_slots: 512, max_flows: 16, ..Config::new(IFINDEX, 1500) };
        Self {
            device: PacketDevice::open(&config).unwrap(),
            handover: Handover::open().unwrap(),
            shared_arena: SharedArena::new().unwrap(),
            watcher: None,
            origin: Origin::Accepted,
            loss_percent: 0,
            dice: Dice(1),
        }
    }

    pub(crate) fn try_adopt<'a>(&mut self, socket: &'a TcpStream) -> Result<Adoption<'a>, Refusal> {
        let fd = socket.as_fd();
        let socket_info = self.handover.inspect(fd)?;
        let mut stream = self.shared_arena.stream().unwrap();
        stream.set_interface(IFINDEX);
        if let Some(watcher) = &mut self.watcher {
            watcher.guard(&stream, fd).unwrap();
        }
        self.device.steer(&flow(&socket_info), Delivery::Exclusive, 1).unwrap();
        let now = Clock::exact();
        match shunt_handover::freeze(fd, &socket_info, self.origin, &mut stream, now) {
            Ok(snapshot) => {
                let mut engine = Connection::new(&snapshot, &socket_info.options, now);
                engine.hold_timestamps_until(stream.timestamps_held_until());
                Ok(Adoption { fd, socket_info, stream, engine, ending: None })
            }
            Err(refusal) => {
                self.unsteer(&socket_info, &stream, fd);
                self.release(&stream);
                Err(refusal)
            }
        }
    }

    pub(crate) fn adopt<'a>(&mut self, socket: &'a TcpStream) -> Adoption<'a> {
        let mut adoption = None;
        wait_until("the socket is adopted", || {
            match self.try_adopt(socket) {
                Ok(adopted) => adoption = Some(adopted),
                Err(refusal) => assert!(refusal.is_temporary(), "{refusal}"),
            }
            adoption.is_some()
        });
        adoption.unwrap()
    }

    /// Takes in what has arrived, runs the timers and sends what is due.
    pub(crate) fn turn(&mut self, adoption: &mut Adoption<'_>) {
        while let Some(frame) = self.device.receive() {
            if self.dice.below(100) >= self.loss_percent {
                adoption.take_in(&frame.bytes[ETHERNET_HEADER_LEN..]);
            }
        }
        let Adoption { socket_info, stream, engine, .. } = adoption;
        engine.handle_timeout(Clock::exact());
        engine.transmit(Clock::exact(), |outgoing| {
            stream.publish_sent(stream.progress().sent.later(outgoing.seq + outgoing.len as u32));
            let headers = headers(socket_info, outgoing);
            let payload = stream.send_ring().slices(outgoing.seq, outgoing.len).into();
            let frame = Frame::new(&headers, payload, Protocol::Tcp);
            self.device.send(&frame, Doorbell::Later).is_ok()
        });
        stream.publish_window_end(engine.window_edge());
        self.device.flush();
    }

    pub(crate) fn turn_until(
        &mut self,
        adoption: &mut Adoption<'_>,
        mut done: impl FnMut(&mut Adoption) -> bool,
    ) {
        wait_until("the engine gets there", || {
            self.turn(adoption);
            done(adoption)
        });
    }

    pub(crate) fn hand_back(&mut self, mut adoption: Adoption<'_>) {
        adoption
            .stream
            .set_grown_buffers(adoption.engine.send_buffer(), adoption.engine.receive_buffer());
        let largest_window = adoption.engine.snapshot(0).max_window;
        adoption.stream.set_peer_state(largest_window, adoption.engine.timestamp_echo());
        self.handover.restore(adoption.fd, &mut adoption.stream).unwrap();
        self.finish(adoption);
    }

    /// Does the steps of hand-back that follow `restore`.
    pub(crate) fn finish(&mut self, adoption: Adoption<'_>) {
        let Adoption { fd, socket_info, stream, engine, ending } = adoption;
        for &held in engine.out_of_order() {
            self.handover.replay_held(&stream, held).unwrap();
        }
        match ending {
            Some(HandBack::Fin) => self.handover.replay_fin(fd, &stream, engine.rcv_nxt()).unwrap(),
            Some(_) => self.handover.replay_reset(fd, &stream, engine.rcv_nxt()).unwrap(),
            None => {}
        }
        self.unsteer(&socket_info, &stream, fd);
        self.handover.resume(fd, &stream).unwrap();
        self.release(&stream);
    }

    pub(crate) fn unsteer(
        &mut self,
        socket_info: &SocketInfo,
        stream: &Stream,
        fd: BorrowedFd<'_>,
    ) {
        self.device.unsteer(&flow(socket_info)).unwrap();
        while let Some(frame) = self.device.receive() {
            // A frame of an earlier connection is refused.
            let _ = self.handover.replay(fd, stream, &frame.bytes[ETHERNET_HEADER_LEN..]);
        }
    }

    fn release(&mut self, stream: &Stream) {
        if let Some(watcher) = &mut self.watcher {
            watcher.release([stream]).unwrap();
            watcher.await_release(TIMEOUT).unwrap();
        }
    }
}

impl Adoption<'_> {
    /// Writes as much as there is room for.
    pub(crate) fn write(&mut self, bytes: &[u8]) -> usize {
        let (len, end) = (bytes.len().min(self.engine.send_space()), self.engine.write_end());
        self.stream.reserve_send(self.stream.progress().queued() + len).unwrap();
        self.stream.send_ring_mut().write(end, &bytes[..len]);
        self.stream.publish_written(end + len as u32);
        self.engine.written(len, false);
        len
    }

    pub(crate) fn read(&mut self, most: usize) -> Vec<u8> {
        let len = most.min(self.engine.readable());
        let bytes = self.stream.receive_ring().slices(self.engine.read_seq(), len).concat();
        self.engine.consumed(len);
        self.stream.publish_read(self.engine.read_seq());
        bytes
    }

    fn take_in(&mut self, packet: &[u8]) {
        let Self { socket_info, stream, engine, ending, .. } = self;
        let word = |bytes: &[u8], at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let tcp = match packet[0] >> 4 {
            4 => &packet[20..word(packet, 2).into()],
            _ => &packet[40..][..word(packet, 4).into()],
        };
        if (word(tcp, 0), word(tcp, 2)) != (socket_info.remote.port(), socket_info.local.port()) {
            return;
        }
        let (segment, read) = (Segment::parse(tcp, false).unwrap(), engine.read_seq());
        let outcome = engine.handle_segment(Clock::exact(), &segment, |seq, bytes, _| {
            stream.reserve_receive((seq - read) as usize + bytes.len()).unwrap();
            stream.receive_ring_mut().write(seq, bytes);
            true
        });
        stream.publish_received(engine.rcv_nxt());
        stream.publish_acknowledged(engine.snd_una(), engine.snd_wnd());
        *ending = ending.or(outcome.hand_back);
    }
}

pub(crate) fn flow(socket_info: &SocketInfo) -> FlowKey {
    FlowKey::new(Protocol::Tcp, socket_info.local, Some(socket_info.remote))
}

fn headers(socket_info: &SocketInfo, outgoing: &Outgoing<'_>) -> Vec<u8> {
    let mut tcp = [0; 60];
    let tcp_len = outgoing.write_header(&mut tcp);
    tcp[..2].copy_from_slice(&socket_info.local.port().to_be_bytes());
    tcp[2..4].copy_from_slice(&socket_info.remote.port().to_be_bytes());
    let octets = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let (source, destination) = (octets(socket_info.local), octets(socket_info.remote));
    let macs = if source.ends_with(&[1]) { [FAR_MAC, NEAR_MAC] } else { [NEAR_MAC, FAR_MAC] };
    let len = |header: usize| ((header + tcp_len + outgoing.len) as u16).to_be_bytes();
    let type_and_ip = match source.len() {
        4 => [&[0x08, 0, 0x45, 0][..], &len(20), &[0, 0, 0x40, 0, 64, 6, 0, 0]].concat(),
        _ => [&[0x86, 0xdd, 0x60, 0, 0, 0][..], &len(0), &[6, 64]].concat(),
    };
    [macs.as_flattened(), &type_and_ip, &source, &destination, &tcp[..tcp_len]].concat()
}
