//! What the program has done that the fast path does not serve, by its name in the manual.

use std::fmt;

use libc::*;

use super::options::OptionName;

/// An option, a control message, a flag or a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Culprit {
    Option(OptionName),
    /// A control message's level and type.
    Message(OptionName),
    /// The lowest of these `MSG_*` flags.
    Flags(i32),
    Named(&'static str),
}

impl Culprit {
    /// An argument that the kernel will refuse.
    pub(crate) const INVALID: Self = Self::Named("an invalid argument");
}

/// Pairs each constant with its name. One that the `libc` crate lacks is given its number.
macro_rules! named {
    ($($name:ident $(= $number:literal)?),* $(,)?) => {
        &[$((named!(@number $name $($number)?), stringify!($name))),*]
    };
    (@number $name:ident) => { $name };
    (@number $name:ident $number:literal) => { $number };
}

type Names = &'static [(i32, &'static str)];

#[rustfmt::skip]
const OPTIONS: [(i32, &str, Names); 5] = [
    (SOL_SOCKET, "SOL_SOCKET", named![
        SO_DEBUG, SO_DONTROUTE, SO_BROADCAST, SO_OOBINLINE, SO_NO_CHECK, SO_REUSEPORT, SO_PASSCRED,
        SO_BINDTODEVICE, SO_GET_FILTER, SO_DETACH_FILTER, SO_MARK, SO_RXQ_OVFL, SO_WIFI_STATUS,
        SO_PEEK_OFF, SO_NOFCS, SO_LOCK_FILTER, SO_SELECT_ERR_QUEUE, SO_MAX_PACING_RATE,
        SO_INCOMING_CPU, SO_ATTACH_BPF, SO_ATTACH_REUSEPORT_CBPF, SO_ATTACH_REUSEPORT_EBPF,
        SO_MEMINFO, SO_ZEROCOPY, SO_TXTIME, SO_BINDTOIFINDEX, SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_NEW,
        SO_TIMESTAMPING_NEW, SO_TIMESTAMPING, SO_PRIORITY, SO_DETACH_REUSEPORT_BPF = 68,
        SO_PREFER_BUSY_POLL = 69, SO_BUSY_POLL_BUDGET = 70, SO_BUF_LOCK = 72, SO_RESERVE_MEM = 73,
        SO_TXREHASH = 74, SO_RCVMARK = 75, SO_RCVPRIORITY = 82,
    ]),
    (SOL_IP, "SOL_IP", named![
        IP_TOS, IP_TTL, IP_OPTIONS, IP_RECVOPTS, IP_RETOPTS, IP_PKTINFO, IP_MTU_DISCOVER, IP_RECVERR,
        IP_RECVTTL, IP_RECVTOS, IP_FREEBIND, IP_IPSEC_POLICY, IP_XFRM_POLICY, IP_PASSSEC,
        IP_TRANSPARENT, IP_MINTTL, IP_CHECKSUM, IP_BIND_ADDRESS_NO_PORT, IP_RECVFRAGSIZE,
        IP_UNICAST_IF, IP_RECVERR_RFC4884 = 26, IP_LOCAL_PORT_RANGE = 51, IP_PROTOCOL = 52,
    ]),
    (SOL_IPV6, "SOL_IPV6", named![
        IPV6_ADDRFORM, IPV6_FLOWINFO, IPV6_UNICAST_HOPS, IPV6_MTU_DISCOVER, IPV6_MTU, IPV6_RECVERR,
        IPV6_V6ONLY, IPV6_FLOWLABEL_MGR, IPV6_FLOWINFO_SEND, IPV6_IPSEC_POLICY, IPV6_XFRM_POLICY,
        IPV6_RECVPKTINFO, IPV6_PKTINFO, IPV6_RECVHOPLIMIT, IPV6_HOPLIMIT, IPV6_RECVHOPOPTS,
        IPV6_HOPOPTS, IPV6_RTHDRDSTOPTS, IPV6_RECVRTHDR, IPV6_RTHDR, IPV6_RECVDSTOPTS, IPV6_DSTOPTS,
        IPV6_RECVPATHMTU, IPV6_DONTFRAG, IPV6_RECVTCLASS, IPV6_TCLASS, IPV6_AUTOFLOWLABEL,
        IPV6_ADDR_PREFERENCES, IPV6_MINHOPCOUNT, IPV6_TRANSPARENT, IPV6_UNICAST_IF,
        IPV6_RECVFRAGSIZE, IPV6_FREEBIND, IPV6_2292PKTINFO, IPV6_2292HOPLIMIT,
    ]),
    (SOL_TCP, "SOL_TCP", named![
        TCP_MAXSEG, TCP_SYNCNT, TCP_DEFER_ACCEPT, TCP_WINDOW_CLAMP, TCP_MD5SIG, TCP_MD5SIG_EXT,
        TCP_THIN_LINEAR_TIMEOUTS, TCP_THIN_DUPACK, TCP_REPAIR, TCP_REPAIR_QUEUE, TCP_QUEUE_SEQ,
        TCP_REPAIR_OPTIONS, TCP_REPAIR_WINDOW, TCP_FASTOPEN, TCP_FASTOPEN_CONNECT, TCP_TIMESTAMP,
        TCP_CC_INFO, TCP_SAVE_SYN, TCP_ULP, TCP_ZEROCOPY_RECEIVE, TCP_TX_DELAY = 37,
        TCP_AO_ADD_KEY = 38, TCP_RTO_MAX_MS = 44, TCP_RTO_MIN_US = 45, TCP_DELACK_MAX_US = 46,
    ]),
    (SOL_UDP, "SOL_UDP", named![
        UDP_CORK, UDP_ENCAP, UDP_NO_CHECK6_TX, UDP_NO_CHECK6_RX, UDP_SEGMENT, UDP_GRO,
    ]),
];

/// The other control messages have the names of options.
const SOCKET_MESSAGES: Names = named![SCM_RIGHTS, SCM_CREDENTIALS, SCM_TXTIME, SCM_TS_OPT_ID = 81];

#[rustfmt::skip]
const FLAGS: Names = named![
    MSG_OOB, MSG_PEEK, MSG_DONTROUTE, MSG_CTRUNC, MSG_TRUNC, MSG_EOR, MSG_WAITALL, MSG_CONFIRM,
    MSG_ERRQUEUE, MSG_MORE, MSG_WAITFORONE, MSG_ZEROCOPY, MSG_FASTOPEN, MSG_CMSG_CLOEXEC,
];

fn find(names: Names, number: i32) -> Option<&'static str> {
    names.iter().find(|&&(other, _)| other == number).map(|&(_, name)| name)
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (noun, (level, number)) = match *self {
            Self::Named(name) => return f.write_str(name),
            Self::Flags(flags) => {
                let lowest = flags & flags.wrapping_neg();
                return match find(FLAGS, lowest) {
                    Some(name) => f.write_str(name),
                    None => write!(f, "the flag {lowest:#x}"),
                };
            }
            Self::Message((SOL_SOCKET, kind)) if find(SOCKET_MESSAGES, kind).is_some() => {
                return f.write_str(find(SOCKET_MESSAGES, kind).unwrap_or_default());
            }
            Self::Option(option) => ("option", option),
            Self::Message(message) => ("cmsg", message),
        };
        let known = OPTIONS.iter().find(|&&(other, ..)| other == level);
        match (known.and_then(|&(.., names)| find(names, number)), known, self) {
            (Some(name), _, Self::Option(_)) => f.write_str(name),
            (Some(name), ..) => write!(f, "{noun} {name}"),
            (None, Some((_, level, _)), _) => write!(f, "{noun} {number} of {level}"),
            (None, None, _) => write!(f, "{noun} {number} of level {level}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_culprit_has_its_name_or_else_its_number() {
        for (culprit, name) in [
            (Culprit::Option((SOL_UDP, UDP_CORK)), "UDP_CORK"),
            (Culprit::Option((SOL_TCP, 37)), "TCP_TX_DELAY"),
            (Culprit::Option((SOL_TCP, 999)), "option 999 of SOL_TCP"),
            (Culprit::Message((SOL_SOCKET, SCM_TXTIME)), "SCM_TXTIME"),
            (Culprit::Message((SOL_SOCKET, SO_MARK)), "cmsg SO_MARK"),
            (Culprit::Message((282, 1)), "cmsg 1 of level 282"),
            (Culprit::Flags(MSG_ZEROCOPY | MSG_DONTROUTE), "MSG_DONTROUTE"),
            (Culprit::Flags(1 << 20), "the flag 0x100000"),
        ] {
            assert_eq!(culprit.to_string(), name);
        }
    }
}
