//! Why a device did not open.

use std::io;

/// Why an interface stays with the kernel: one line, with the cause and what to do.
#[derive(Debug, thiserror::Error)]
#[error("{interface}: {cause}")]
pub struct OpenError {
    pub(crate) interface: String,
    pub(crate) cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("this interface was not named; add it to SHUNT_INTERFACES (--interface)")]
    NotNamed,
    #[error("only Ethernet, VLAN, bond and IPoIB interfaces can be accelerated; name another")]
    WrongKind,
    #[error(
        "this bond broadcasts or balances adaptively; use 802.3ad, balance-xor, balance-rr, \
         active-backup or SHUNT_DEVICE=packet"
    )]
    BondMode,
    #[error(
        "its member {0} has no RDMA card; take that out of the bond, or use SHUNT_DEVICE=packet"
    )]
    MemberWithoutCard(String),
    #[error("this bond changed while it was being opened; it will be tried again")]
    BondChanged,
    #[error("this bond has no active member; bring one up")]
    NoActiveMember,
    #[error("cannot use xdp: this interface's frames arrive on its members")]
    XdpOverMembers,
    #[error("IPoIB is not in datagram mode; write \"datagram\" to the interface's mode in sysfs")]
    NotDatagramMode,
    #[error(transparent)]
    Card(#[from] shunt_qp_mgr::OpenError),
    #[error(transparent)]
    Netdev(#[from] shunt_netdev::OpenError),
    #[error("the model refused: {0}")]
    Model(#[from] shunt_model::Error),
    #[error(transparent)]
    Other(#[from] io::Error),
}
