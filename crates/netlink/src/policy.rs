//! Whether the kernel applies a firewall, NAT or IPsec, all of which accelerated packets would
//! skip.

use std::ffi::CStr;

use rustix::fs::{self, Access};
use shunt_sys::{Errno, Result, file};
use zerocopy::FromBytes;

use crate::message::{self, NLM_F_DUMP, NetfilterHeader, Request};
use crate::socket::{self, Socket};

const NFT_MSG_GETCHAIN: u16 = 0x0a04;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_USE: u16 = 6;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NF_DROP: u32 = 0;

const NFPROTO_ARP: u8 = 3;
const NFPROTO_NETDEV: u8 = 5;
const NF_NETDEV_INGRESS: u32 = 0;
const NF_INET_FORWARD: u32 = 2;
const NF_INET_LOCAL_OUT: u32 = 3;
const NF_INET_POST_ROUTING: u32 = 4;

const XFRM_MSG_GETSPDINFO: u16 = 0x25;
const XFRMA_SPD_INFO: u16 = 1;

/// The prefix of the netdev tables that Shunt itself uses for steering on kernels without tcx.
const OWN_TABLE_PREFIX: &[u8] = b"shunt-";

const PROC_NET: &CStr = c"/proc/thread-self/net";
const LEGACY_TABLE_LISTS: [&CStr; 2] =
    [c"/proc/thread-self/net/ip_tables_names", c"/proc/thread-self/net/ip6_tables_names"];

/// What a network namespace does to the packets of its own sockets. Anything that cannot be read is
/// assumed to be in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Rules look at arriving packets.
    pub filters_input: bool,
    /// Rules look at the packets that this host sends.
    pub filters_output: bool,
    /// Rules translate addresses. [`Conntrack::lookup`](crate::Conntrack::lookup) tells whether
    /// that affects a given connection.
    pub translates: bool,
    /// There are IPsec policies.
    pub ipsec: bool,
}

/// The start of `struct xfrmu_spdinfo`: how many policies there are of each direction.
#[derive(FromBytes)]
#[repr(C)]
struct PolicyCounts {
    input: u32,
    output: u32,
    _forward: u32,
    socket_input: u32,
    socket_output: u32,
}

impl Policy {
    const UNKNOWN_FIREWALL: Self =
        Self { filters_input: true, filters_output: true, translates: true, ipsec: false };

    /// Reads the calling thread's namespace. Without `CAP_NET_ADMIN`, every answer is yes.
    pub fn read() -> Self {
        Self::read_or_guess().0
    }

    /// As [`read`](Self::read). Also returns whether a shortage of descriptors forced a guess, in
    /// which case the caller should read again later.
    pub fn read_or_guess() -> (Self, bool) {
        // Open one socket at a time, so that two free descriptors are enough. `HiddenFd` needs two.
        let chains = match Socket::open(socket::NETFILTER) {
            Err(Errno::PROTONOSUPPORT) => Ok(Self::default()),
            opened => opened.and_then(|mut socket| nftables(&mut socket)),
        };
        let (legacy, ipsec) = (legacy_tables(), has_ipsec_policies());
        let is_guess = [chains.err(), legacy.err(), ipsec.err()]
            .iter()
            .any(|error| matches!(*error, Some(Errno::MFILE | Errno::NFILE)));
        let firewall = or_unknown(chains).union(or_unknown(legacy));
        let ipsec = ipsec.unwrap_or_else(|error| {
            tracing::debug!(%error, "cannot read the IPsec policies; assuming some");
            true
        });
        (Self { ipsec, ..firewall }, is_guess)
    }

    fn union(self, other: Self) -> Self {
        Self {
            filters_input: self.filters_input || other.filters_input,
            filters_output: self.filters_output || other.filters_output,
            translates: self.translates || other.translates,
            ipsec: self.ipsec || other.ipsec,
        }
    }
}

fn or_unknown(firewall: Result<Policy>) -> Policy {
    firewall.unwrap_or_else(|error| {
        tracing::debug!(%error, "cannot read the firewall; assuming that it does everything");
        Policy::UNKNOWN_FIREWALL
    })
}

/// Lists only chains, because listing every rule can take seconds on some hosts.
fn nftables(netfilter: &mut Socket) -> Result<Policy> {
    let mut request = Request::new(NFT_MSG_GETCHAIN, NLM_F_DUMP, NetfilterHeader::default());
    match netfilter.dump(&mut request, chain_effect) {
        // A kernel without nftables gives this error.
        Err(Errno::INVAL) => Ok(Policy::default()),
        chains => Ok(chains?.into_iter().fold(Policy::default(), Policy::union)),
    }
}

/// What a base chain can do to this host's packets.
fn chain_effect(body: &[u8]) -> Option<Policy> {
    let (header, chain) = message::split::<NetfilterHeader>(body)?;
    let hook = chain.nested(NFTA_CHAIN_HOOK).big_endian(NFTA_HOOK_HOOKNUM)?;
    let is_own =
        chain.text(NFTA_CHAIN_TABLE).is_some_and(|name| name.starts_with(OWN_TABLE_PREFIX));
    let is_input = match (header.family, hook) {
        (NFPROTO_NETDEV, _) if is_own => return None,
        (NFPROTO_NETDEV, _) => hook == NF_NETDEV_INGRESS,
        (NFPROTO_ARP, _) | (_, NF_INET_FORWARD) => return None,
        (_, hook) => !matches!(hook, NF_INET_LOCAL_OUT | NF_INET_POST_ROUTING),
    };
    // Nothing can jump to a base chain, so its use count is the number of its rules.
    let has_rules = chain.big_endian(NFTA_CHAIN_USE) != Some(0);
    let is_nat = chain.text(NFTA_CHAIN_TYPE) == Some(b"nat");
    let filters = (has_rules && !is_nat) || chain.big_endian(NFTA_CHAIN_POLICY) == Some(NF_DROP);
    Some(Policy {
        filters_input: filters && is_input,
        filters_output: filters && !is_input,
        translates: has_rules && is_nat,
        ipsec: false,
    })
}

/// A legacy iptables table exists in a namespace only once somebody has used it there.
fn legacy_tables() -> Result<Policy> {
    let mut policy = Policy::default();
    for path in LEGACY_TABLE_LISTS {
        match file::read_text(path) {
            Ok(names) => policy = policy.union(legacy_effect(&names)),
            // The module is not loaded, unless all of /proc is missing.
            Err(Errno::NOENT) => fs::access(PROC_NET, Access::EXISTS)?,
            Err(error) => return Err(error),
        }
    }
    Ok(policy)
}

fn legacy_effect(names: &str) -> Policy {
    let mut tables = names.lines();
    let filters = tables.clone().any(|name| name != "nat");
    let translates = tables.any(|name| name == "nat");
    Policy { filters_input: filters, filters_output: filters, translates, ipsec: false }
}

fn has_ipsec_policies() -> Result<bool> {
    let mut socket = match Socket::open(socket::XFRM) {
        Err(Errno::PROTONOSUPPORT) => return Ok(false),
        socket => socket?,
    };
    socket.get(&mut Request::new(XFRM_MSG_GETSPDINFO, 0, 0u32), |body| {
        let counts: PolicyCounts = message::split::<u32>(body)?.1.get(XFRMA_SPD_INFO)?;
        Some(counts.input | counts.output | counts.socket_input | counts.socket_output != 0)
    })
}
