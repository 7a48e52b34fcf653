//! Options, `ioctl`, `fcntl` and `shutdown`, on any path.

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use shunt_device::{Device, Pacing, Protocol};
use shunt_settings::Settings;
use shunt_stats::Reason;
use shunt_sys::{Result, option};

use crate::socket::{Path, Socket};
use crate::{SocketId, Stack};

const SO_RCVTIMEO_NEW: i32 = 66;
const SO_SNDTIMEO_NEW: i32 = 67;
const HARDWARE_STAMPS: u32 =
    libc::SOF_TIMESTAMPING_RX_HARDWARE | libc::SOF_TIMESTAMPING_RAW_HARDWARE;
const BYTES_PER_KILOBIT: u64 = 125;

/// An integer option's value.
pub(crate) fn int(value: &[u8]) -> Option<i32> {
    value.first_chunk().copied().map(i32::from_ne_bytes)
}

/// Writes as much of `bytes` at `offset` as `value` has room for.
pub(crate) fn put(value: &mut [u8], offset: usize, bytes: &[u8]) {
    value.iter_mut().skip(offset).zip(bytes).for_each(|(to, from)| *to = *from);
}

/// An unsigned field of any width. Both supported architectures are little-endian.
pub(crate) fn number(field: &[u8]) -> u64 {
    let mut bytes = [0; 8];
    put(&mut bytes, 0, field);
    u64::from_le_bytes(bytes)
}

/// Adds to such a field, which wraps.
pub(crate) fn add_to(field: &mut [u8], amount: u64) {
    put(field, 0, &number(field).wrapping_add(amount).to_le_bytes());
}

pub(crate) fn is_timeout(level: i32, name: i32) -> bool {
    level == SOL_SOCKET
        && matches!(name, libc::SO_RCVTIMEO | libc::SO_SNDTIMEO | SO_RCVTIMEO_NEW | SO_SNDTIMEO_NEW)
}

/// Whether a `timeval` is negative. The kernel then never waits, but reads it back as "for ever".
fn is_negative(timeval: &[u8]) -> bool {
    timeval.first_chunk().is_some_and(|&seconds| i64::from_ne_bytes(seconds) < 0)
}

/// libvma's `vma_rate_limit_t`, which programs pass as `SO_MAX_PACING_RATE`.
fn rate_limit(value: &[u8]) -> Option<Pacing> {
    let &[a, b, c, d, e, f, g, h, i, j, _, _] = value else { return None };
    let (rate, burst) = (u32::from_ne_bytes([a, b, c, d]), u32::from_ne_bytes([e, f, g, h]));
    Some(Pacing { kilobits_per_second: rate, burst, typical_packet: u16::from_ne_bytes([i, j]) })
}

impl Socket {
    /// Gives a new socket the options that the settings ask for. One that the kernel refuses
    /// leaves the kernel's default, as it would for the program.
    pub(crate) fn apply_defaults(&self, settings: &Settings) {
        let set = |level, name, value| _ = option::set(self.fd(), level, name, value);
        if self.transport.protocol == Protocol::Udp {
            self.raise_receive_buffer(settings);
            if !settings.multicast_loop {
                set(SOL_IP, libc::IP_MULTICAST_LOOP, 0);
                set(SOL_IPV6, libc::IPV6_MULTICAST_LOOP, 0);
            }
            return;
        }
        let switches = [
            (libc::TCP_NODELAY, settings.tcp_nodelay),
            (libc::TCP_QUICKACK, settings.tcp_quickack),
        ];
        switches.into_iter().filter(|&(_, on)| on).for_each(|(name, _)| set(SOL_TCP, name, 1));
        settings.tcp_mss.inspect(|&mss| set(SOL_TCP, libc::TCP_MAXSEG, mss as i32));
        if let Some(algorithm) = settings.tcp_congestion {
            let _ = option::set_bytes(
                self.fd(),
                SOL_TCP,
                libc::TCP_CONGESTION,
                algorithm.name().as_bytes(),
            );
        }
    }

    fn raise_receive_buffer(&self, settings: &Settings) {
        let (fd, floor) = (self.fd(), settings.udp_buffer_min as i32);
        if floor != 0 && option::get(fd, SOL_SOCKET, libc::SO_RCVBUF).is_ok_and(|size| size < floor)
        {
            // The kernel doubles what it is given.
            let set = |name| option::set(fd, SOL_SOCKET, name, (floor + 1) / 2);
            let _ = set(libc::SO_RCVBUFFORCE).or_else(|_| set(libc::SO_RCVBUF));
        }
    }

    /// Takes on the kernel's rate, in bytes a second, keeping any burst that the program gave.
    pub(crate) fn read_pacing(&mut self, rate: Option<u64>) {
        let kilobits = rate
            .filter(|&rate| rate != u64::MAX && rate != 0)
            .and_then(|rate| u32::try_from(rate.div_ceil(BYTES_PER_KILOBIT)).ok());
        self.pacing = kilobits.map(|kilobits_per_second| Pacing {
            kilobits_per_second,
            ..self.pacing.unwrap_or_default()
        });
    }

    fn set_pacing(&mut self, value: &[u8], kernel: impl Fn() -> Result<usize>) -> Result<usize> {
        if let Some(pacing) = rate_limit(value) {
            let rate = Some(u64::from(pacing.kilobits_per_second) * BYTES_PER_KILOBIT)
                .filter(|&rate| rate != 0);
            option::set_bytes(
                self.fd(),
                SOL_SOCKET,
                libc::SO_MAX_PACING_RATE,
                &rate.unwrap_or(u64::MAX).to_ne_bytes(),
            )?;
            self.pacing = Some(pacing);
        } else {
            kernel()?;
        }
        let mut rate = [0; 8];
        option::get_bytes(self.fd(), SOL_SOCKET, libc::SO_MAX_PACING_RATE, &mut rate)?;
        self.read_pacing(Some(u64::from_ne_bytes(rate)));
        Ok(0)
    }

    /// Shunt has begun to carry its traffic.
    pub(crate) fn note_accelerated(&self, interface: &str) {
        if !self.counters.accelerated() {
            self.counters.adoptions.add(1);
            self.counters.interface.set(interface);
            self.counters.reason.set(None);
            self.publish_names();
        }
    }
}

impl Stack {
    /// Serves `setsockopt`. `kernel` makes the call as the program did.
    pub fn set_option(
        &mut self,
        id: SocketId,
        level: i32,
        name: i32,
        value: &[u8],
        kernel: impl Fn() -> Result<usize>,
    ) -> Result<usize> {
        if (level, name) == (SOL_SOCKET, libc::SO_MAX_PACING_RATE) {
            return self.set_rate(id, value, kernel);
        }
        if (level, name) == (SOL_SOCKET, libc::SO_TIMESTAMPING)
            && int(value).is_some_and(|flags| flags as u32 & HARDWARE_STAMPS != 0)
            && self.host.settings().vma_options.stamp_clock.is_none()
        {
            return Err(shunt_sys::Errno::PERM);
        }
        if is_timeout(level, name) && is_negative(value) {
            self.disable_with_children(id, Reason::SocketOption);
        }
        if let Some(served) = self.set_stream_option(id, (level, name), value, &kernel) {
            return served;
        }
        self.before_datagram_option(id, (level, name));
        let Some(socket) = self.sockets.get_mut(id) else { return kernel() };
        kernel()?;
        match (level, name) {
            (SOL_TCP, libc::TCP_WINDOW_CLAMP) => {
                socket.window_clamp =
                    int(value).filter(|&clamp| clamp > 0).map(|clamp| clamp as u32)
            }
            (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_UNICAST_HOPS) => {
                socket.chose_hop_limit = true
            }
            (SOL_SOCKET, libc::SO_RCVBUF) if socket.transport.protocol == Protocol::Udp => {
                socket.raise_receive_buffer(self.host.settings())
            }
            // No announcement and no option shows a policy that one socket has to itself.
            (SOL_IP, libc::IP_XFRM_POLICY | libc::IP_IPSEC_POLICY)
            | (SOL_IPV6, libc::IPV6_XFRM_POLICY | libc::IPV6_IPSEC_POLICY) => {
                self.disable_with_children(id, Reason::Ipsec)
            }
            _ => {}
        }
        self.after_datagram_option(id, (level, name), value);
        Ok(0)
    }

    /// A new rate changes a paced ring in place. To start or stop being paced is to change rings.
    fn set_rate(
        &mut self,
        id: SocketId,
        value: &[u8],
        kernel: impl Fn() -> Result<usize>,
    ) -> Result<usize> {
        let Some(socket) = self.sockets.get_mut(id) else { return kernel() };
        let was_paced = socket.pacing.is_some();
        socket.set_pacing(value, kernel)?;
        let changes_rings = socket.pacing.is_some() != was_paced;
        if let Path::Stream(connection) = &socket.path {
            let port = connection.port;
            if changes_rings || self.sending_port(id, port) != Ok(port) {
                self.hand_back(id, Reason::SocketOption);
            }
        }
        self.after_datagram_option(id, (SOL_SOCKET, libc::SO_MAX_PACING_RATE), value);
        if changes_rings {
            self.finish_sends(id);
            self.close_paced_ring(id);
        }
        Ok(0)
    }

    /// Serves `getsockopt`. `kernel` makes the call and returns the bytes that it gave the program.
    pub fn get_option<'a>(
        &mut self,
        id: SocketId,
        level: i32,
        name: i32,
        kernel: impl FnOnce() -> Result<&'a mut [u8]>,
    ) -> Result<()> {
        let value = match self.sockets.get(id).map(|socket| &socket.path) {
            Some(Path::Stream(_)) => self.get_stream_option(id, (level, name), kernel)?,
            Some(Path::Datagram(_)) => return self.get_datagram_option(id, (level, name), kernel),
            _ => kernel()?,
        };
        if let Some(carryover) = self.sockets.get(id).and_then(|socket| socket.carryover.as_ref()) {
            carryover.correct(level, name, value);
        }
        Ok(())
    }

    /// Takes in what has reached an adopted connection's ring, before a call that reports the
    /// connection's state. The kernel would already have acted on a reset that is waiting there.
    pub fn catch_up(&mut self, id: SocketId) {
        if let Some(Path::Stream(connection)) = self.sockets.get(id).map(|socket| &socket.path) {
            let device =
                Self::port(&mut self.ports, connection.port).map(|port| port.ring.device());
            // Only a card with a clock can be asked quickly whether it has a frame under way.
            device
                .filter(|it| it.capabilities().hardware_time)
                .into_iter()
                .for_each(Device::catch_up);
            self.poll();
        }
    }

    /// The answer to an `ioctl`, unless the kernel has it.
    pub fn query(&mut self, id: SocketId, request: libc::c_ulong) -> Option<i32> {
        if self.is_adopted(id) {
            self.poll();
        }
        match &self.sockets.get(id)?.path {
            Path::Stream(connection) => connection.query(request),
            _ => self.query_datagram(id, request),
        }
    }

    /// The program has changed the socket's status flags.
    pub fn status_changed(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(id).filter(|socket| socket.is_adopted()) {
            socket.read_blocking();
        }
    }

    /// Serves `shutdown`, which is always the kernel's.
    pub fn shut_down(
        &mut self,
        id: SocketId,
        how: i32,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        if !self.hand_back_for_shutdown(id, how) {
            return Ok(0);
        }
        let result = kernel();
        // An unconnected datagram socket is shut down although the call fails.
        if self
            .sockets
            .get(id)
            .is_some_and(|socket| result.is_ok() || socket.transport.protocol == Protocol::Udp)
        {
            self.disable(id, Reason::Closing);
        }
        result
    }
}
