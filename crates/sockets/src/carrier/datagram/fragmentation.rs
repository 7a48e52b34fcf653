//! Sending a datagram that is longer than its path's MTU, in IP fragments.

use libc::{IP_PMTUDISC_DONT, IP_PMTUDISC_OMIT, IP_PMTUDISC_WANT};
use rustix::rand::{GetRandomFlags, getrandom};
use shunt_device::{Doorbell, SendError};
use shunt_policy::Direction;
use shunt_ring::{Fragments, Ring, UDP_HEADER_LEN, Uncut};
use shunt_sys::option;

use super::destinations::Fast;
use super::segmentation::send_together;
use crate::SECOND;
use crate::carrier::Context;
use crate::socket::Socket;
use crate::socket::options::ip_option;

/// Linux learns no smaller path MTU by default (`min_pmtu`).
const LEAST_MTU: usize = 552;
const IDENTIFICATIONS_AT_ONCE: usize = 64;

/// Whether one destination's long datagrams leave by its ring.
#[derive(Debug)]
pub(super) enum Fragmenting {
    /// With the IPv6 identifications that are still unused. As in Linux, they are random.
    Allowed(Vec<[u8; 4]>),
    /// The kernel sends or refuses them. That is checked again at this time.
    RefusedUntil(u64),
}

impl Fast {
    fn mtu(&self) -> usize {
        self.headers.ip_len() + UDP_HEADER_LEN + self.longest_payload
    }

    /// Whether the kernel would fragment a datagram of `len` bytes just as the ring will.
    pub(super) fn may_fragment(&mut self, len: usize, socket: &Socket, cx: &mut Context) -> bool {
        // IPv6's length field does not count its own header.
        let is_ipv4 = self.grounds.0.flow.local.is_ipv4();
        let counted = len + UDP_HEADER_LEN + if is_ipv4 { self.headers.ip_len() } else { 0 };
        match self.fragmenting.as_deref() {
            _ if counted > u16::MAX.into() => false,
            Some(Fragmenting::Allowed(_)) => true,
            Some(&Fragmenting::RefusedUntil(time)) if cx.clock.now() < time => false,
            _ => {
                let allowed = self.admit_fragments(socket, cx);
                let refusal = Fragmenting::RefusedUntil(cx.clock.now() + SECOND);
                let state = allowed.map_or(refusal, |()| Fragmenting::Allowed(Vec::new()));
                self.fragmenting = Some(Box::new(state));
                allowed.is_some()
            }
        }
    }

    /// Asks the socket's options and the host's policy. From then on, reviews judge the fragments too.
    #[cold]
    fn admit_fragments(&mut self, socket: &Socket, cx: &mut Context) -> Option<()> {
        let (fd, mtu, (permit, path)) = (socket.fd(), self.mtu(), &mut *self.grounds);
        let local = permit.flow.local;
        // Linux discards an IPv4 datagram if 64 of this host's other fragments arrive in the middle of
        // it (`ipfrag_max_dist`), as they can while a thread is preempted.
        let able = cx.rings.ring(self.slot)?.device().capabilities();
        (able.keeps_batches_whole || able.cuts_fragments || local.is_ipv6()).then_some(())?;
        let kernels_mtu = match ip_option(fd, local, libc::IP_MTU_DISCOVER, libc::IPV6_MTU_DISCOVER)
        {
            Ok(IP_PMTUDISC_DONT | IP_PMTUDISC_WANT) => path.hop.route.mtu,
            Ok(IP_PMTUDISC_OMIT) => cx.rings.ring(self.slot)?.link().mtu,
            _ => return None,
        };
        let is_forbidden =
            local.is_ipv6() && option::get(fd, libc::SOL_IPV6, libc::IPV6_DONTFRAG) != Ok(0);
        if is_forbidden || kernels_mtu as usize != mtu || mtu < LEAST_MTU {
            return None;
        }
        *permit = cx.network.judge_fragments(permit, Direction::Out)?;
        Some(())
    }

    /// Queues the fragments of a datagram that [`may_fragment`](Self::may_fragment) has passed.
    pub(super) fn send_fragments(
        &mut self,
        payload: [&[u8]; 2],
        ring: &mut Ring,
        doorbell: Doorbell,
    ) -> Result<(), SendError> {
        let mtu = self.mtu();
        let Some(Fragmenting::Allowed(unused)) = self.fragmenting.as_deref_mut() else {
            return Err(SendError::TooLong);
        };
        if self.grounds.0.flow.local.is_ipv4() && ring.device().capabilities().cuts_fragments {
            return ring.send(&Uncut::new(&mut self.headers, payload, mtu).frame(), doorbell);
        }
        let mut fragments = Fragments::new(&mut self.headers, payload, mtu, || {
            if unused.is_empty() {
                unused.resize(IDENTIFICATIONS_AT_ONCE, [0; 4]);
                let _ = getrandom(unused.as_flattened_mut(), GetRandomFlags::INSECURE);
            }
            unused.pop().unwrap_or_default()
        });
        let count = fragments.count();
        let queued = send_together(count, ring, |ring, index| {
            let doorbell = if index + 1 == count { doorbell } else { Doorbell::Later };
            ring.send(&fragments.frame(index), doorbell)
        })?;
        // A part of a datagram is of no use, so the kernel sends all of it again.
        if queued == count { Ok(()) } else { Err(SendError::TooLong) }
    }
}
