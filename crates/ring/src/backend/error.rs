//! Why a device did not open.

use std::io;

use shunt_mlx5::BadGeometry;
use shunt_sys::Errno;

/// Why an interface stays with the kernel: one line, with the cause and what to do.
#[derive(Debug, thiserror::Error)]
#[error("{interface}: {cause}")]
pub struct OpenError {
    pub(super) interface: String,
    pub(super) cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("this interface was not named; add it to SHUNT_INTERFACES (--interface)")]
    NotNamed,
    #[error("only Ethernet, VLAN, bond and IPoIB interfaces can be accelerated; name another")]
    WrongKind,
    #[error(
        "no RDMA card is behind this interface; to accelerate it anyway, name it in \
         SHUNT_INTERFACES (--interface) with SHUNT_DEVICE=auto"
    )]
    NoCard,
    #[error("the mlx5 device needs a ConnectX-4 or later; use SHUNT_DEVICE=auto")]
    NotMlx5,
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
    #[error("IPoIB is not in datagram mode; write \"datagram\" to the interface's mode in sysfs")]
    NotDatagramMode,
    #[error("cannot list the network interfaces: {0}")]
    Links(Errno),
    #[error("cannot allocate packet buffers: {0}; lower SHUNT_MEMORY")]
    Memory(Errno),
    #[error("{0}; use SHUNT_DEVICE=verbs")]
    Geometry(#[from] BadGeometry),
    #[error(transparent)]
    Verbs(#[from] shunt_verbs::Error),
    #[error(transparent)]
    Netdev(#[from] shunt_netdev::OpenError),
    #[error("the model refused: {0}")]
    Model(#[from] shunt_model::Error),
    #[error(transparent)]
    Other(#[from] io::Error),
}
